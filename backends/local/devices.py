"""What to run on, in which precision, and how much of it to use."""

import ctypes
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from schemas.config import Dtype
from schemas.errors import BackendError, DeviceMemoryError, SetupError, without_message

logger = logging.getLogger(__name__)

_CPU_CACHE_BYTES = 640 * 2**20
# For graphs, activations, and sampling a full step over a large vocabulary.
_GPU_WORKING_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Tuning:
    step_tokens: int
    tokens_beside_replies: int
    encoder_tokens: int
    cheap_rows: int
    """Roughly how many rows of a pass take as long as reading the weights does."""


def tuning(device: torch.device) -> Tuning:
    if device.type == "cuda":
        return Tuning(
            step_tokens=2048, tokens_beside_replies=2048, encoder_tokens=16384, cheap_rows=128
        )
    return Tuning(step_tokens=512, tokens_beside_replies=128, encoder_tokens=1536, cheap_rows=12)


def can_fuse(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether our own layers are the faster. With AMX, oneDNN's products should be."""
    if device.type == "cuda":
        return True
    features = torch.cpu.get_capabilities()
    if dtype == torch.bfloat16:
        return not features.get("amx_bf16") and bool(features.get("avx2"))
    return dtype == torch.float32 and bool(features.get("avx2"))


def on_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Unlike `torch.tensor`, it doesn't wait for the device to finish its work."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)


def prepare_thread(device: torch.device) -> None:
    """Call it on the thread that will run the device's models, before any of them loads."""
    torch.set_grad_enabled(False)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        return
    # oneDNN and torch each keep 1,024 compiled kernels, one for each shape. A flat batch has a
    # new shape at nearly every step, so those would grow to a gigabyte and save no time.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


def return_freed_memory() -> None:
    """Packing frees hundreds of megabytes in pieces, which glibc would keep."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def finite(results: torch.Tensor) -> torch.Tensor:
    if not results.isfinite().all():
        raise FloatingPointError("the model's results are not finite")
    return results


def is_out_of_memory(error: Exception) -> bool:
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or "DefaultCPUAllocator" in str(error)  # That one raises a RuntimeError.


def failed_pass(error: Exception) -> BackendError:
    """Logs it, and returns what a client may know. torch's own text can name other processes."""
    logger.error("A forward pass failed with %s", without_message(error))
    if is_out_of_memory(error):
        text = str(error)
        figures = re.findall(r"(?:ried to allocate|total capacity of|of which) [\d.]+ \w+", text)
        labels = ("the pass asked for", "the device has", "and its free memory was")
        sizes = (" ".join(figure.split()[-2:]) for figure in figures)
        detail = ", ".join(map(" ".join, zip(labels, sizes, strict=False)))
        return DeviceMemoryError(f"The device ran out of memory{detail and ': '}{detail}.")
    return BackendError("The model failed on this request. The server's log has the cause.")


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise SetupError(f"device {name} is not available: torch sees {count} CUDA devices")
    return torch.device("cuda", index)


def choose_dtype(name: Dtype, device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively. Emulated, it is slower than float32."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
        return torch.bfloat16 if native else torch.float16
    features = torch.cpu.get_capabilities()
    native = any(features.get(feature) for feature in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if native else torch.float32


def cache_capacity(
    device: torch.device, token_bytes: int, context_length: int, gpu_share: float
) -> int:
    """Tokens to cache: that share of a GPU's spare memory; on a CPU, 640 MiB or a context."""
    token_bytes = max(token_bytes, 1)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(device)[0]
        return int(max(free - _GPU_WORKING_BYTES, free / 2) * gpu_share) // token_bytes
    wanted = max(_CPU_CACHE_BYTES // token_bytes, context_length)
    return min(wanted, psutil.virtual_memory().available // 2 // token_bytes)
