"""The CPU's kernels against the formulas, at sizes that fill no strip or tile evenly."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from backends.base import Branch, Generation, Sampling
from backends.local.cpu import tapes
from backends.local.cpu.attention import bundled
from backends.local.cpu.ops import CpuOps
from backends.local.ops import AttentionOptions, Finish, HeadShape
from backends.local.tiles import cut_tiles, spans_of
from tests.support.engines import run_together, tokens_of
from tests.support.kernels import attention_error
from tests.support.models import load_backend, load_stock, save_tiny

DTYPES = st.sampled_from([torch.float32, torch.bfloat16])
SIZES = st.sampled_from([2, 8, 34, 64, 80])


@settings(max_examples=60)
@given(
    dtype=DTYPES,
    seed=st.integers(0, 99),
    spans=st.lists(st.tuples(st.integers(1, 70), st.integers(0, 150)), min_size=1, max_size=4),
    heads=st.tuples(st.sampled_from([1, 3, 40]), st.integers(1, 3)),
    sizes=st.tuples(SIZES, SIZES),
    window=st.sampled_from([None, 1, 17, 100]),
    softcap=st.sampled_from([None, 1.5]),
    is_causal=st.booleans(),
)
def test_attention(loader, dtype, **case):
    error = loader.worker("cpu").call(lambda: attention_error(CpuOps(dtype), **case))
    assert error < (1e-5 if dtype == torch.float32 else 2e-2)


@settings(max_examples=60)
@given(
    dtype=DTYPES,
    branches=st.lists(
        st.tuples(
            st.sampled_from([127, 128, 200, 256, 300]), st.integers(0, 70), st.integers(1, 5)
        ),
        min_size=2,
        max_size=14,
    ),
    group=st.sampled_from([1, 3]),
    size=SIZES,
    window=st.sampled_from([None, 17, 150]),
)
def test_bundled_attention_is_that_of_each_branch_alone(
    loader, dtype, branches, group, size, window
):
    """A branch leaves the trunk, has some tokens of its own, and ends in its rows."""
    paths, free = [], 300
    for fork, own, _ in branches:
        paths.append(np.r_[:fork, free : free + own])
        free += own

    def results():
        torch.manual_seed(0)
        ops, options = CpuOps(dtype), AttentionOptions(0.3, window)
        cache = [ops.array(torch.randn(free, 2, size).to(dtype)) for _ in range(2)]
        queries = [ops.array(torch.randn(rows, 2 * group, size).to(dtype)) for *_, rows in branches]

        def attend(queries, paths):
            spans = spans_of([*map(len, queries)], [*map(len, paths)])
            shape = HeadShape(2 * group, 2, size, size, dtype)
            plan = ops.plan(np.concatenate(paths), spans, shape, is_causal=True)
            return ops.attend(np.concatenate(queries), *cache, plan, options)

        apart = [attend([rows], [path]) for rows, path in zip(queries, paths, strict=True)]
        return attend(queries, paths), np.concatenate(apart)

    np.testing.assert_array_equal(*loader.worker("cpu").call(results))


def test_only_tiles_that_share_most_of_their_paths_are_bundled():
    paths = [np.r_[:200, 300], np.r_[:200, 301], np.r_[:150, 302:350], np.r_[:90, 400:510]]
    tiles = cut_tiles(spans_of([1] * 4, [*map(len, paths)]), 1, 8)
    assert bundled(tiles, np.concatenate(paths))[:, -1].tolist() == [3, 0, 0, 1]


async def test_replayed_passes_equal_direct_ones_on_more_threads_than_cores(
    loader, tmp_path, monkeypatch
):
    folder, asked = save_tiny(tmp_path, "qwen3"), Sampling(seed=1)
    monkeypatch.setattr(tapes, "_KEPT_TAPES", 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: os.cpu_count() + 5)
    played, play = [], tapes.play
    monkeypatch.setattr(tapes, "play", lambda *given: played.append(len(given[1])) or play(*given))

    async def replies(most_rows):
        monkeypatch.setattr(tapes, "_MOST_ROWS", most_rows)
        played.clear()
        work = [Generation([n] * n, 9 * n, asked, alternatives=0) for n in range(1, 8)]
        results = await run_together(loader, load_backend(loader, folder), work)
        return list(map(tokens_of, results)), max(played) > 2

    (replayed, has_tapes), (direct, has_any) = await replies(32), await replies(0)
    assert (has_tapes, has_any) == (True, False)
    assert replayed == direct


@settings(max_examples=60)
@given(
    dtype=DTYPES,
    finish=st.sampled_from(Finish),
    rows=st.sampled_from([1, 7, 17, 300]),
    depth=st.sampled_from([2, 50, 1000]),
    width=st.sampled_from([2, 62, 64, 330]),
)
def test_linear_layers(loader, dtype, finish, rows, depth, width):
    def errors():
        torch.manual_seed(0)
        ops, inputs = CpuOps(dtype), 3 * torch.randn(rows, depth).to(dtype)
        weight, bias = (torch.randn(width, depth) / depth**0.5).to(dtype), torch.randn(width)
        residual = np.ones((rows, width), np.float32) if finish is Finish.ADDED else None
        actual = ops.tensor(ops.linear(weight, bias, finish)(ops.array(inputs), residual))
        expected = functional.linear(inputs.double(), weight.double(), bias.double())
        gate, other = expected.chunk(2, 1)
        expected = {
            Finish.GATED: functional.silu(gate) * other,
            Finish.GELU: functional.gelu(expected),
            Finish.ADDED: expected + 1,
        }.get(finish, expected)
        return ((actual - expected).abs() / (1 + expected.abs())).max(), actual.dtype

    error, kind = loader.worker("cpu").call(errors)
    assert error < (5e-5 if kind == torch.float32 else 2**-8)


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_f"), reason="those have just run")
def test_the_kernels_of_a_processor_with_only_avx2():
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "attention or linear"]
    result = subprocess.run(command, env=os.environ | older, capture_output=True, text=True)
    assert "3 passed" in result.stdout, result.stdout


async def test_a_large_key_bias_costs_no_precision_in_bfloat16(loader, tmp_path):
    slow_rope = {"rope_type": "default", "rope_theta": 1e15}
    model = load_stock(save_tiny(tmp_path, "qwen2", rope_parameters=slow_rope))
    for layer in model.model.layers:
        for projection, bias in ((layer.self_attn.k_proj, 128), (layer.self_attn.q_proj, 16)):
            projection.bias.view(-1, 8)[:, 3] = bias
            projection.weight.view(-1, 8, 32)[:, 3] = 0
    model.save_pretrained(tmp_path)
    tokens = list(range(100))
    expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)[tokens[:-1], tokens[1:]]

    backend = load_backend(loader, str(tmp_path), dtype="bfloat16")
    (scores,) = await backend.score([Branch(tokens[:1], [tokens[1:]])])

    assert (torch.tensor(scores.logprobs[0]) - expected).abs().mean() < 0.1
