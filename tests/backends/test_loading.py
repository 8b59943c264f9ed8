"""What is chosen at load, and what happens when a fast path turns out to be wrong."""

import subprocess
import sys

import pytest
import torch

from backends.local import devices, packing
from backends.local.cpu.ops import CpuOps
from backends.local.runners.flat import FlatRunner
from backends.local.runners.fused import FusedRunner
from backends.local.runners.native import NativeRunner, Resumption
from schemas.errors import SetupError
from tests.support.engines import assert_generates_as_stock
from tests.support.models import load_backend, load_stock, save_tiny

CPU = torch.device("cpu")
needs_packing = pytest.mark.skipif(not packing.can_pack(CPU, torch.float32), reason="x86 only")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def attention_one_percent_off(monkeypatch):
    right = CpuOps.attend

    def wrong(ops, *inputs):
        return ops.array(ops.tensor(right(ops, *inputs)) * 1.01)

    monkeypatch.setattr(CpuOps, "attend", wrong)


@pytest.mark.usefixtures("attention_one_percent_off")
def test_a_fault_smaller_than_the_rounding_of_bfloat16_is_found(loader, tmp_path):
    folder = save_tiny(tmp_path, "granite")
    assert isinstance(load_backend(loader, folder, dtype="bfloat16").engine.runner, NativeRunner)


@pytest.mark.usefixtures("attention_one_percent_off")
async def test_wrong_flat_attention_falls_back_to_native(loader, folder, caplog):
    backend = load_backend(loader, folder)
    assert isinstance(backend.engine.runner, NativeRunner)
    assert "unfused, which is slower: its results differ from the stock model's" in caplog.text
    await assert_generates_as_stock(backend, folder)


def test_state_that_chunks_would_lose_is_found_in_bfloat16(loader, tmp_path):
    backend = load_backend(loader, save_tiny(tmp_path, "mamba"), dtype="bfloat16")
    assert backend.engine.runner.resumption is Resumption.TOKENS


@needs_packing
async def test_wrong_packing_falls_back_to_plain_layers(loader, folder, monkeypatch, caplog):
    monkeypatch.setattr("backends.local.runners.selection.can_fuse", lambda *_: False)
    right = packing.PackedLinear.forward
    monkeypatch.setattr(packing.PackedLinear, "forward", lambda *inputs: right(*inputs) * 1.1)
    backend = load_backend(loader, folder)
    assert isinstance(backend.engine.runner, FlatRunner)
    assert "unpacked" in caplog.text
    await assert_generates_as_stock(backend, folder)


@needs_packing
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_packing_replaces_every_linear_layer_and_changes_no_result(tmp_path, family):
    model, tokens = load_stock(save_tiny(tmp_path, family)), torch.tensor([[4, 5, 6]])
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_()
    expected = model(tokens).logits
    packing.pack_linear_layers(model)
    assert not {"Linear", "Conv1D"} & {type(module).__name__ for module in model.modules()}
    assert torch.allclose(model(tokens).logits, expected, atol=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_keeps_the_fast_path(loader, folder, dtype, caplog):
    assert isinstance(
        load_backend(loader, folder, dtype=dtype).engine.runner, FlatRunner | FusedRunner
    )
    assert "slower" not in caplog.text


@pytest.mark.parametrize(
    ("features", "dtype"),
    [({"avx512_bf16": True}, torch.bfloat16), ({"avx2": True}, torch.float32)],
)
def test_auto_dtype_follows_the_processor(monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert devices.choose_dtype("auto", CPU) == dtype


def test_a_missing_gpu_is_an_error():
    with pytest.raises(SetupError, match="cuda:99 is not available"):
        devices.choose_device("cuda:99")


def test_the_context_fits_the_model_and_the_cache(loader, folder):
    assert load_backend(loader, folder).context_length == 512
    assert load_backend(loader, folder, max_model_len=100).context_length == 100
    assert load_backend(loader, folder, cache_tokens=50).context_length == 50
    with pytest.raises(SetupError, match="512 tokens that it supports"):
        load_backend(loader, folder, max_model_len=513)
    with pytest.raises(SetupError, match="the cache's 50 tokens"):
        load_backend(loader, folder, max_model_len=100, cache_tokens=50)


@pytest.mark.parametrize(
    ("files", "visible", "warns"),
    [(["nvidia0"], "0", True), (["nvidia0"], "", False), ([], "0", False)],
)
def test_a_gpu_that_is_there_but_unusable_is_reported(
    tmp_path, monkeypatch, caplog, files, visible, warns
):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    for name in files:
        (tmp_path / name).touch()
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", too_old)
    choose = devices.choose_device.__wrapped__
    assert choose("auto") == CPU
    assert ("GPU IS NOT USED" in caplog.text, "too old" in caplog.text) == (warns, warns)
    with pytest.raises(SetupError, match="cuda is not available: The NVIDIA driver"):
        choose("cuda")


def test_running_out_of_memory_at_load_is_not_blamed_on_the_model(loader, tmp_path, monkeypatch):
    def full(runner, batch):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(NativeRunner, "forward", full)
    with pytest.raises(torch.OutOfMemoryError):
        load_backend(loader, save_tiny(tmp_path, "bloom"))


def test_no_compiler_is_imported_before_its_device_is_used():
    program = "import sys, backends.local.loading; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
