"""What a server does about its GPU before the ready line."""

import gc
import weakref

import pytest
import torch
from transformers import AutoModel

from backends.local import devices
from backends.local.cuda import drawing, ops
from backends.local.encoder_selection import choose_encoder
from backends.local.encoders import PaddedEncoder
from backends.local.pooling import Pooling
from backends.local.runners.native import NativeRunner
from schemas.errors import SetupError
from tests.cuda.conftest import IS_REAL
from tests.support.engines import assert_generates_as_stock
from tests.support.models import load_backend, load_stock, save_tiny

pytestmark = pytest.mark.skipif(IS_REAL, reason="they change what the GPU is like")


@pytest.fixture(autouse=True)
def _few_graphs(pretend, monkeypatch):
    monkeypatch.setattr(devices, "graph_rows", lambda weights: 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), "llama")


async def test_a_fault_in_the_kernel_for_prompts_is_found_at_load(
    gpu_loader, folder, monkeypatch, caplog
):
    right = ops._attend

    def too_large(queries, keys, values, plan, options):
        if any(tiling.width > 16 for tiling, _ in plan.tiles):
            raise RuntimeError("out of resource: shared memory")
        return right(queries, keys, values, plan, options)

    monkeypatch.setattr(ops, "_attend", too_large)
    ops._check_attention.cache_clear()
    backend = load_backend(gpu_loader, folder, device="cuda")
    assert isinstance(backend.engine.runner, NativeRunner)
    assert "native runner, which is slower: out of resource" in caplog.text
    await assert_generates_as_stock(backend, folder)


async def test_wrong_draws_are_found_at_load(gpu_loader, folder, monkeypatch, caplog):
    right = drawing.draw_tokens
    monkeypatch.setattr(drawing, "draw_tokens", lambda *given: right(*given) // 2)
    backend = load_backend(gpu_loader, folder, device="cuda")
    assert "Drawing tokens on the CPU, which is slower: its tokens differ" in caplog.text
    await assert_generates_as_stock(backend, folder)


async def test_layers_that_wait_are_never_captured(gpu_loader, folder, monkeypatch, caplog):
    right = ops.CudaOps.rms_norm

    def waiting(self, states, *others):
        states.sum().item()
        return right(self, states, *others)

    monkeypatch.setattr(ops.CudaOps, "rms_norm", waiting)
    backend = load_backend(gpu_loader, folder, device="cuda")
    assert "no CUDA graphs, which is slower: its layers wait for the GPU" in caplog.text
    await assert_generates_as_stock(backend, folder)


def test_caches_are_sized_after_all_weights_and_share_the_memory(
    gpu_loader, pretend, folder, monkeypatch
):
    with gpu_loader.together():
        backends = [
            load_backend(gpu_loader, folder, device="cuda", cache_tokens=None) for _ in "ab"
        ]
        monkeypatch.setattr(pretend, "free_bytes", 256_000)
    # Half stays free for passes, the models take 0.8 of the rest, and a token takes 256 bytes.
    assert [each.engine.runner.capacity for each in backends] == [200, 200]
    assert [each.context_length for each in backends] == [200, 200]


async def test_a_model_that_overflows_in_float16_takes_float32_or_is_refused(
    gpu_loader, pretend, tmp_path, monkeypatch, caplog
):
    model = load_stock(save_tiny(tmp_path, "llama"))
    model.model.layers[0].mlp.down_proj.weight *= 30_000
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(pretend, "capability", (7, 5))
    with pytest.raises(SetupError, match="overflows in float16"):
        load_backend(gpu_loader, str(tmp_path), device="cuda", dtype="float16")
    backend = load_backend(gpu_loader, str(tmp_path), device="cuda", dtype="auto")
    assert "so it takes float32" in caplog.text
    await assert_generates_as_stock(backend, str(tmp_path))
    gpu = torch.device("cuda", 0)
    dtypes = [devices.choose_dtype("auto", gpu, family) for family in ("llama", "gemma3_text")]
    assert dtypes == [torch.float16, torch.float32]


@pytest.mark.parametrize(("is_faulty", "loads"), [(False, 1), (True, 2)])
def test_an_embedder_is_never_in_memory_twice(worker, tmp_path, monkeypatch, is_faulty, loads):
    folder, copies = save_tiny(tmp_path, "qwen3", AutoModel), []

    def load():
        assert not any(each() for each in copies)
        model = AutoModel.from_pretrained(folder).to(worker.device)
        copies.append(weakref.ref(model))
        return model

    if is_faulty:
        right = PaddedEncoder._run
        monkeypatch.setattr(
            PaddedEncoder, "_run", lambda own, texts: right(own, texts) * len(texts)
        )
    gc.disable()
    try:
        worker.call(lambda: choose_encoder(load, Pooling(["lasttoken"], torch.nn.Identity()), 512))
    finally:
        gc.enable()
    assert len(copies) == loads
