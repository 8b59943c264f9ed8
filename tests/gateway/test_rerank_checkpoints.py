"""A setting in a checkpoint's files is honoured as sentence-transformers does it, or refused."""

import json
import shutil

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers import AutoModel, AutoModelForCausalLM

from gateway.loading.models import load_models
from schemas.config import Settings
from schemas.embeddings import EmbeddingRequest
from schemas.errors import SetupError
from tests.support.margins import margins
from tests.support.models import save_tiny
from tests.support.rerankers import answering_tokenizer

MODULE, LIBRARY = "sentence_bert_config.json", "config_sentence_transformers.json"
KINDS = ("embedder", "pooled", "causal")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root, tokenizer = tmp_path_factory.mktemp("chains"), answering_tokenizer()
    tokenizer.pad_token = "<bos>"
    for family, auto_class in (("bert", AutoModel), ("qwen3", AutoModelForCausalLM)):
        tokenizer.save_pretrained(root / family)
        save_tiny(root / family, family, auto_class, vocab_size=len(tokenizer))
    pooled = [Transformer(str(root / "bert")), Pooling(32)]
    causal = Transformer(str(root / "qwen3"), transformer_task="text-generation")
    chains = (
        SentenceTransformer(modules=pooled),
        CrossEncoder(modules=[*pooled, Dense(32, 1, module_output_name="scores")]),
        CrossEncoder(modules=[causal, LogitScore(41, 40)]),
    )
    for kind, chain in zip(KINDS, chains, strict=True):
        chain.save(str(root / kind), create_model_card=False)
    return root


@pytest.fixture
def edited(saved, tmp_path):
    def edit(kind, changes):
        folder = shutil.copytree(saved / kind, tmp_path / kind)
        for name, fields in changes.items():
            (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))
        return str(folder)

    return edit


def load(loader, folder):
    return load_models(Settings(models=[folder], device="cpu", dtype="float32"), loader)


@pytest.mark.parametrize("kind", KINDS)
async def test_do_lower_case(loader, edited, kind):
    prompt = {"prompts": {"web": "<|im_start|>FIND "}, "default_prompt_name": "web"}
    folder = edited(kind, {MODULE: {"do_lower_case": True}, LIBRARY: prompt})
    # Python would lower the last letter to a final sigma, and the library's normaliser doesn't.
    registry, text = load(loader, folder), "BERLIN \u03a9\u03a3"
    if kind == "embedder":
        reply = await registry.models[folder].embed("", EmbeddingRequest(input=text))
        actual, expected = reply["data"][0]["embedding"], SentenceTransformer(folder).encode(text)
    else:
        actual = await margins(registry, "WHO?", [text])
        expected = CrossEncoder(folder).predict([("WHO?", text)], activation_fn=torch.nn.Identity())
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("causal", {"max_seq_length": 40}),
        ("pooled", {"max_seq_length": 90, "tokenizer_args": {"model_max_length": 40}}),
        ("embedder", {"processing_kwargs": {"text": {"max_length": 40, "padding": "longest"}}}),
    ],
)
def test_a_stated_length(loader, edited, kind, fields):
    folder = edited(kind, {MODULE: fields})
    assert load(loader, folder).models[folder].backend.context_length == 40


def test_the_librarys_older_file_names_are_read(loader, edited, tmp_path):
    folder = edited("embedder", {MODULE: {"max_seq_length": 40}})
    (tmp_path / "embedder" / MODULE).rename(tmp_path / "embedder" / "sentence_roberta_config.json")
    assert load(loader, folder).models[folder].backend.context_length == 40


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {MODULE: {"processing_kwargs": {"text": {"add_special_tokens": False}}}},
            "processing_kwargs.text.add_special_tokens",
        ),
        ({MODULE: {"tokenizer_args": {"add_eos_token": True}}}, "tokenizer_args.add_eos_token"),
        ({MODULE: {"config_kwargs": {"is_causal": False}}}, "config_kwargs.is_causal"),
        ({MODULE: {"query_length": 32}}, "query_length"),
        (
            {MODULE: {"modality_config": {"text": {"method_output_name": "pooler_output"}}}},
            "pooler",
        ),
        (
            {
                "1_Pooling/config.json": {"include_prompt": False},
                LIBRARY: {"prompts": {"web": "Find: "}, "default_prompt_name": "web"},
            },
            "include_prompt",
        ),
        ({"config.json": {"auto_map": {"AutoModel": "modeling.OtherBert"}}}, "modeling.OtherBert"),
        ({"config.json": {"model_type": "longt5"}}, "encoder-decoder of the type longt5"),
    ],
)
@pytest.mark.parametrize("kind", ["embedder", "pooled"])
def test_a_setting_that_would_be_ignored_is_refused(loader, edited, kind, changes, cause):
    with pytest.raises(SetupError, match=cause):
        load(loader, edited(kind, changes))


def test_a_remote_class_with_the_stock_name_is_logged(loader, edited, caplog):
    load(loader, edited("pooled", {"config.json": {"auto_map": {"AutoModel": "own.BertModel"}}}))
    assert "in place of the remote own.BertModel" in caplog.text
