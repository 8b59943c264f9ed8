from dataclasses import replace

import numpy as np
import pytest
import voyageai
from langchain_openai import OpenAIEmbeddings
from openai import BadRequestError, OpenAI
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers import AutoModel

from backends.checkpoint import fetch_tokenizer, load_tokenizer
from gateway.loading.models import load_models
from schemas.config import Settings
from schemas.embeddings import EmbeddingRequest
from schemas.errors import InvalidRequestError, SetupError
from tests.support.models import MINILM, save_tiny
from tests.support.servers import serving

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "How many people live in Berlin?",
    "",
    " Zoë\n柏林 ",
    "Berlin has many museums. " * 50,
    "A",
]


@pytest.fixture(scope="module")
def models(loader):
    """With the default precision."""
    return load_models(Settings(models=[EMBEDDER], device="cpu"), loader).models


@pytest.fixture(scope="module")
def served(models):
    with serving(models) as server:
        yield server


@pytest.fixture(scope="module")
def library():
    return SentenceTransformer(EMBEDDER, device="cpu")


@pytest.fixture
def client(served):
    with OpenAI(base_url=f"{served.url}/v1", api_key="unused") as client:
        yield client


def vectors(client, texts, **options):
    return np.array(
        [
            each.embedding
            for each in client.embeddings.create(model=EMBEDDER, input=texts, **options).data
        ]
    )


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_vectors_equal_the_librarys(client, library, options):
    assert vectors(client, TEXTS, **options) == pytest.approx(library.encode(TEXTS), abs=1e-5)


def test_a_long_text_is_cut_only_when_asked(client, library):
    text = "Berlin has many museums. " * 60
    with pytest.raises(BadRequestError, match=r"256 tokens.*input\[1\] has 302.*truncate"):
        vectors(client, ["short", text])
    assert vectors(client, text, extra_body={"truncate": True})[0] == pytest.approx(
        library.encode(text), abs=1e-5
    )


def test_fewer_dimensions_are_normalised_again(client, library):
    expected = library.encode(TEXTS, truncate_dim=64, normalize_embeddings=True)
    assert vectors(client, TEXTS, dimensions=64) == pytest.approx(expected, abs=1e-5)


def test_langchain(served, library):
    options = {"base_url": f"{served.url}/v1", "api_key": "unused", "http_client": served.http}
    embeddings = OpenAIEmbeddings(model=EMBEDDER, check_embedding_ctx_length=False, **options)
    assert embeddings.embed_query(TEXTS[0]) == pytest.approx(library.encode(TEXTS[0]), abs=1e-5)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        ({"input": [9906]}, "check_embedding_ctx_length=False"),
        ({"input": []}, "`input`"),
        ({"input": ["a"] * 2049}, "1 over the limit"),
        ({"dimensions": 385}, "only 384"),
        ({"prompt_name": "passage"}, "no such prompt"),
        ({"input_type": "query"}, "leave out `input_type`"),
        ({"input_type": "query", "prompt_name": "query"}, "either this or"),
        ({"output_dtype": "int8"}, "can't honour"),
        ({"truncate_prompt_tokens": 0}, "1 or more, or -1"),
    ],
)
def test_refusals(served, fields, cause):
    response = served.post("embeddings", **{"input": "a"} | fields)
    assert (response.is_client_error, cause in response.text) == (True, True), response.text


@pytest.mark.parametrize(
    ("family", "modes"),
    [
        ("bert", ("cls", "max", "mean_sqrt_len_tokens", "weightedmean")),
        ("mpnet", ("mean",)),
        ("qwen3", ("lasttoken",)),
        ("t5", ("mean",)),
    ],
)
async def test_other_architectures_and_poolings(loader, tmp_path, caplog, family, modes):
    caplog.set_level("INFO")
    tokenizer = load_tokenizer(fetch_tokenizer(MINILM))
    if family != "bert":
        tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(tmp_path / "base")
    base = save_tiny(
        tmp_path / "base", family, AutoModel, vocab_size=len(tokenizer), pad_token_id=0
    )
    modules = [Transformer(base, max_seq_length=400), Pooling(32, modes), Dense(32 * len(modes), 8)]
    library = SentenceTransformer(modules=modules, prompts={"query": "Find: "}, device="cpu")
    library.save(folder := str(tmp_path / "chain"), create_model_card=False)
    model = load_models(Settings(models=[folder], device="cpu"), loader).models[folder]
    for name in (None, "query"):
        reply = await model.embed(folder, EmbeddingRequest(input=TEXTS, prompt_name=name))
        actual = np.array([each["embedding"] for each in reply["data"]])
        assert actual == pytest.approx(library.encode(TEXTS, prompt_name=name), abs=1e-4)
    assert "at a time" not in caplog.text


@pytest.fixture(scope="module")
def prompted(models):
    """MiniLM with prompts, such as other checkpoints have."""
    model = models[EMBEDDER]
    prompts = {"query": "Find [SEP] this: ", "passage": "Text: "}
    return replace(model, chain=replace(model.chain, settings={"prompts": prompts}))


async def embedded(model, text, **fields):
    return (await model.embed("", EmbeddingRequest(input=text, **fields)))["data"][0]["embedding"]


@pytest.mark.parametrize(("direction", "kept"), [("right", "one two"), ("left", "four five")])
async def test_a_cut_keeps_the_prompt_whole(prompted, library, direction, kept):
    fields = {"prompt_name": "query", "truncation_direction": direction}
    actual = await embedded(prompted, "one two three four five", truncate_prompt_tokens=8, **fields)
    assert actual == pytest.approx(library.encode(f"Find [SEP] this: {kept}"), abs=1e-5)
    with pytest.raises(InvalidRequestError, match="no room"):
        await embedded(prompted, "one", truncate_prompt_tokens=6, **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"models": [EMBEDDER], "as_reranker": True},
        {"models": [{"model": EMBEDDER, "as_reranker": True}]},
    ],
)
def test_as_reranker_is_refused(loader, fields):
    with pytest.raises(SetupError, match="as_reranker can't make a reranker of this embedding"):
        load_models(Settings(**fields), loader)


@pytest.mark.parametrize(
    ("kind", "prompt"), [(None, ""), ("query", "Find [SEP] this: "), ("document", "Text: ")]
)
def test_the_voyage_client(prompted, library, kind, prompt):
    text = "Berlin has many museums. " * 60
    with serving({EMBEDDER: prompted}) as server:
        client = voyageai.Client(api_key="unused", base_url=f"{server.url}/v1")
        reply = client.embed([text], EMBEDDER, input_type=kind, output_dimension=64)
    expected = library.encode(prompt + text, truncate_dim=64, normalize_embeddings=True)
    assert reply.embeddings[0] == pytest.approx(expected, abs=1e-5)
