"""The CUDA path with no GPU: Triton interprets the kernels, and compiles them for real ones.

Capturing and replaying a graph is the one part that only a GPU can run.
"""

import importlib
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.base import Generation, Sampling
from backends.local.cuda.graphs import Graphs
from backends.local.fused_decoder import FusedDecoder
from backends.local.runners.flat import FlatRunner, flat_layers
from backends.local.runners.fused import FusedRunner
from tests.support.engines import ids_of, run_together, spied, tokens_of
from tests.support.kernels import attention_error
from tests.support.models import load_stock, save_tiny

triton = pytest.importorskip("triton")
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def cuda_ops():
    module = importlib.import_module("backends.local.cuda.ops")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_ENOUGH_TASKS", 8)  # Each task takes milliseconds here.
        yield module.CudaOps


@settings(max_examples=25)
@given(
    dtype=st.sampled_from([torch.float32, torch.float16]),
    seed=st.integers(0, 99),
    spans=st.lists(
        st.tuples(st.sampled_from([1, 2, 30]), st.integers(0, 150)), min_size=1, max_size=2
    ),
    heads=st.tuples(st.sampled_from([1, 3]), st.integers(1, 2)),
    sizes=st.sampled_from([(8, 8), (24, 40)]),
    window=st.sampled_from([None, 1, 70]),
    softcap=st.sampled_from([None, 1.5]),
    is_causal=st.booleans(),
)
def test_attention(cuda_ops, dtype, **case):
    assert attention_error(cuda_ops(CPU, dtype), **case) < (
        1e-5 if dtype == torch.float32 else 4e-3
    )


@pytest.mark.parametrize(
    ("family", "path"), [("qwen3", "graphs"), ("qwen2", "fused"), ("gemma2", "flat")]
)
async def test_a_model_equals_the_stock_one(loader, cuda_ops, tmp_path, monkeypatch, family, path):
    folder, ops, captured = save_tiny(tmp_path, family), cuda_ops(CPU, torch.float32), []
    monkeypatch.setattr(Graphs, "capture", lambda _, work: captured.append(work) or work)
    model, stock = load_stock(folder), load_stock(folder)
    layers = flat_layers(model, 512)
    if path == "flat":
        runner = FlatRunner(model, 64, layers, ops)
    else:
        runner = FusedRunner(
            FusedDecoder(model, layers, ops, 512), 64, uses_graphs=path == "graphs"
        )
    prompts = [[*range(5, 23)], [5, 6, 9], [7]]
    greedy = [Generation(each, 3, Sampling(temperature=0), alternatives=0) for each in prompts]

    results = await run_together(loader, spied(loader, runner, step_tokens=13)[0], greedy)

    for prompt, chunks in zip(prompts, results, strict=True):
        logits = stock(torch.tensor([prompt + ids_of(chunks)])).logits[0, len(prompt) - 1 : -1]
        best = logits.log_softmax(-1).amax(-1).tolist()
        assert [token.logprob for token in tokens_of(chunks)] == pytest.approx(best, abs=2e-4)
    assert len(captured) == (3 if path == "graphs" else 0), "passes of 13, 7 and 3 rows"


@pytest.mark.parametrize("capability", ["86", "90"])
def test_the_kernels_compile_for_real_gpus(tmp_path, capability):
    command = [sys.executable, "-m", "tests.support.compile_kernels", capability]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["attend", "join", "rotate", "attend", "rotate"], result.stderr
