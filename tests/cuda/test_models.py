"""Each kind of model gives the stock model's results on the GPU, by the path that it should."""

import asyncio
import logging
import random

import numpy as np
import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from backends.base import Branch, Generation, Grammar, Images, Pair, Sampling, SplitPair
from backends.checkpoint import open_checkpoint
from backends.local.runners.flat import FlatRunner
from backends.local.runners.fused import FusedRunner
from backends.local.runners.native import NativeRunner
from backends.vision import Prompt
from schemas.config import ModelOptions
from schemas.errors import BackendError
from tests.cuda.conftest import IS_REAL
from tests.support.engines import drain, ids_of, run_together, tokens_of
from tests.support.models import END, SHAPE, byte_vocabulary, load_backend, load_stock, save_tiny
from tests.support.rerankers import save_kalm
from tests.support.vision import CLIP_TOWER

ON_GPU = {"device": "cuda", "dtype": "float32"}
GREEDY = Sampling(temperature=0)
TOKENS = random.Random(0).choices(range(3, 250), k=500)
# The long one takes wide tiles, and is too large for a graph of the pretend device.
PROMPTS = [TOKENS[:300] if IS_REAL else TOKENS[:30], [*TOKENS[:2], 9], [7]]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@pytest.fixture(scope="module")
def dense(gpu_loader, tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("dense"), "qwen3")
    return load_backend(gpu_loader, folder, **ON_GPU), folder


async def assert_equals_stock(loader, backend, stock, tolerance=5e-4):
    asked = [Generation(each, 4, GREEDY, alternatives=2) for each in PROMPTS]
    for prompt, chunks in zip(PROMPTS, await run_together(loader, backend, asked), strict=True):
        ids = ids_of(chunks)
        rows = stock(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        actual = [[each.logprob, each.alternatives[0][1]] for each in tokens_of(chunks)]
        expected = torch.stack([rows[range(4), ids], rows.amax(-1)], 1)
        torch.testing.assert_close(torch.tensor(actual), expected, atol=tolerance, rtol=0)
        assert all(own == best for own, best in actual)
    (scores,) = await backend.score([Branch(TOKENS[:3], [TOKENS[3:15], [5]])])
    rows = stock(torch.tensor([TOKENS[:14]])).logits[0, 2:].log_softmax(-1)
    assert scores.logprobs[0] == pytest.approx(rows[range(12), TOKENS[3:15]], abs=tolerance)


@pytest.mark.parametrize(
    ("family", "changes", "kind", "has_graphs"),
    [
        ("qwen3", {}, FusedRunner, True),
        ("qwen2", {}, FusedRunner, True),
        ("gemma2", {}, FlatRunner, True),
        ("qwen3_moe", EXPERTS, FlatRunner, True),
        ("qwen3_5_text", {}, NativeRunner, False),
    ],
)
async def test_a_language_model(gpu_loader, tmp_path, caplog, family, changes, kind, has_graphs):
    folder = save_tiny(tmp_path, family, **changes)
    backend = load_backend(gpu_loader, folder, **ON_GPU)
    assert type(backend.engine.runner) is kind, caplog.text
    assert not has_graphs or backend.engine.runner.graphs, caplog.text
    assert "Drawing tokens on the CPU" not in caplog.text
    await assert_equals_stock(gpu_loader, backend, load_stock(folder))


@pytest.mark.parametrize("family", ["qwen3", "granite"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"] if IS_REAL else ["float16"])
async def test_half_precision(gpu_loader, tmp_path, caplog, family, dtype):
    folder = save_tiny(tmp_path, family)
    backend = load_backend(gpu_loader, folder, device="cuda", dtype=dtype)
    assert "slower" not in caplog.text
    tolerance = 0.05 if dtype == "float16" else 0.4
    await assert_equals_stock(gpu_loader, backend, load_stock(folder), tolerance)


async def test_constrained_and_drafted_replies_are_those_of_the_cpu(gpu_loader, dense):
    backend, folder = dense
    penalised = Sampling(temperature=0, repetition_penalty=1.1, logit_bias={97: 9, 98: 8})
    grammar, stops = Grammar('root ::= ([ab]{1,4} ", x"){3}'), frozenset({END})
    asked = [
        Generation([*b"abab, xab"], 24, penalised, stops, grammar=grammar),
        Generation([*b"aaaaaaaa"], 12, Sampling(temperature=0, logit_bias={97: 99})),
        Generation([1], 9, Sampling(temperature=0, logit_bias={END: 99}), stops, min_tokens=3),
    ]
    on_cpu = load_backend(gpu_loader, folder)
    for some in (asked, asked[:1], asked[1:2]):
        expected = list(map(ids_of, await run_together(gpu_loader, on_cpu, some)))
        assert list(map(ids_of, await run_together(gpu_loader, backend, some))) == expected


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
async def test_a_step_waits_once_and_only_after_the_next_has_started(gpu_loader, pretend, tmp_path):
    backend = load_backend(gpu_loader, save_tiny(tmp_path, "llama"), **ON_GPU, prompt_lookup=False)
    backend.jumps_forward = False
    penalised = Sampling(top_p=0.9, top_k=50, repetition_penalty=1.2, frequency_penalty=1)
    asked = [
        Generation([1, 2], 5, penalised, alternatives=3),
        Generation([3], 5, grammar=Grammar("root ::= [a-z]{99}")),
    ]
    branches = [Branch([4, 5], [[6, 7, 8], [9]])]
    if pretend:
        pretend.log.clear()
        await run_together(gpu_loader, backend, asked)
        assert pretend.log == ["replay", *["replay", "wait"] * 4, "wait"]
        pretend.log.clear()
        await backend.score(branches)
        assert pretend.log == ["replay", "wait"]
        return
    torch.cuda.set_sync_debug_mode("error")  # It lets only a wait for an event pass.
    try:
        assert len(ids_of((await run_together(gpu_loader, backend, asked))[0])) == 5
        await backend.score(branches)
    finally:
        torch.cuda.set_sync_debug_mode("default")


async def test_nan_fails_only_its_own_request(gpu_loader, tmp_path):
    model = load_stock(save_tiny(tmp_path, "llama"))
    model.model.embed_tokens.weight[100] = torch.inf
    model.save_pretrained(tmp_path)
    backend = load_backend(gpu_loader, str(tmp_path), **ON_GPU)
    good = Generation([1, 2], 5, Sampling(temperature=0, logit_bias={100: -100}))
    bad = Generation([1, 2], 5, Sampling(logit_bias={100: 100}))
    streams = [drain(await backend.generate(each)) for each in (good, bad)]
    chunks, failure = await asyncio.gather(*streams, return_exceptions=True)
    assert isinstance(failure, BackendError)
    assert ids_of(chunks) == ids_of(await drain(await backend.generate(good)))


@pytest.mark.parametrize(
    ("family", "changes"),
    [("bert", {}), ("modernbert", {"local_attention": 16}), ("distilbert", {})],
)
async def test_a_reranker(gpu_loader, tmp_path, caplog, family, changes):
    caplog.set_level(logging.INFO)
    auto_class = AutoModelForSequenceClassification
    ids = {"pad_token_id": 1, "bos_token_id": 0, "cls_token_id": 0, "sep_token_id": 2}
    folder = save_tiny(tmp_path, family, auto_class, num_labels=1, **ids | changes)
    backend = gpu_loader.cross_encoder(open_checkpoint(folder), ModelOptions(**ON_GPU))
    assert ("Padding" in caplog.text) == (family == "distilbert")
    pairs = [Pair(TOKENS[:length], None) for length in (3, 40, 150)]
    stock = auto_class.from_pretrained(folder)
    expected = [stock(torch.tensor([pair.ids])).logits.item() for pair in pairs]
    assert await backend.run(pairs) == pytest.approx(expected, abs=5e-4)


async def test_a_causal_embedder(gpu_loader, tmp_path):
    folder = save_tiny(tmp_path, "qwen3", AutoModel)
    (tmp_path / "pooling").mkdir()
    (tmp_path / "pooling/config.json").write_text('{"pooling_mode": "lasttoken"}')
    (tmp_path / "modules.json").write_text(
        '[{"path": "", "type": "sentence_transformers.models.Transformer"},'
        ' {"path": "pooling", "type": "sentence_transformers.models.Pooling"}]'
    )
    backend = gpu_loader.embedder(open_checkpoint(folder), ModelOptions(**ON_GPU))
    texts, stock = [TOKENS[:9], TOKENS[9:19]], AutoModel.from_pretrained(folder)
    expected = [stock(torch.tensor([ids])).last_hidden_state[0, -1].tolist() for ids in texts]
    np.testing.assert_allclose(
        await backend.run([Pair(x, None) for x in texts]), expected, atol=5e-4
    )


async def test_kalm(gpu_loader, tmp_path):
    checkpoint = open_checkpoint(save_kalm(tmp_path))
    pairs = [SplitPair(TOKENS[:9], TOKENS[9:end], 4, "") for end in (20, 22, 60)]
    on_gpu, on_cpu = (
        gpu_loader.kalm(checkpoint, ModelOptions(device=device, dtype="float32"), (5, 6))
        for device in ("cuda", "cpu")
    )
    assert await on_gpu.run(pairs) == pytest.approx(await on_cpu.run(pairs), abs=5e-4)


async def test_images(gpu_loader, tmp_path):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "llava",
        text_config=SHAPE | {"model_type": "llama"},
        vision_config=CLIP_TOWER | {"model_type": "clip_vision_model"},
        image_token_index=255,
    )
    stock = AutoModelForImageTextToText.from_config(config).eval()
    stock.save_pretrained(tmp_path)
    prompts = []
    for seed in range(3):
        pixels = np.random.default_rng(seed).random((1, 3, 32, 32), np.float32)
        images = Images(17, {"pixel_values": pixels}, {}, str(seed))
        prompts.append(Prompt([1, *[255] * 16, *TOKENS[:6]], images))
    options = ModelOptions(**ON_GPU, cache_tokens=512)
    checkpoint, asked = open_checkpoint(str(tmp_path)), prompts[2]
    backend = gpu_loader.language_model(checkpoint, byte_vocabulary(), options, prompts[:2])
    generation = Generation(asked.tokens, 3, GREEDY, alternatives=0, images=asked.images)
    chunks = await drain(await backend.generate(generation))
    ids = torch.tensor([asked.tokens + ids_of(chunks)[:-1]])
    rows = stock(input_ids=ids, pixel_values=torch.tensor(pixels)).logits[0, -3:].log_softmax(-1)
    logprobs = [token.logprob for token in tokens_of(chunks)]
    assert logprobs == pytest.approx(rows.amax(-1).tolist(), abs=5e-3)
