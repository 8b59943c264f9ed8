"""What to run on, in which precision, and how much of it to use."""

import ctypes
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch

from schemas.config import Dtype
from schemas.errors import BackendError, DeviceMemoryError, SetupError, first_line, without_message

logger = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")
_CPU_CACHE_BYTES = 640 * 2**20
# Bounds the cache's bookkeeping, for models whose tokens take little or no memory.
_MAX_CACHE_TOKENS = 2**20
_LARGE_GPU_BYTES = 70 * 2**30
# Their activations pass float16's largest number.
_WIDE_FAMILIES = ("gemma2", "gemma3", "gemma3_text", "glm4", "plamo2", "t5gemma2")


@dataclass(frozen=True)
class Tuning:
    step_tokens: int
    tokens_beside_replies: int
    encoder_tokens: int
    cheap_rows: int
    """Roughly how many rows of a pass take as long as reading the weights does."""


def tuning(device: torch.device) -> Tuning:
    if device.type != "cuda":
        return Tuning(512, tokens_beside_replies=128, encoder_tokens=1536, cheap_rows=12)
    is_large = torch.cuda.get_device_properties(device).total_memory >= _LARGE_GPU_BYTES
    tokens = 8192 if is_large else 2048
    return Tuning(tokens, tokens_beside_replies=tokens, encoder_tokens=16384, cheap_rows=128)


def pass_seconds(weights: int) -> float:
    """Roughly how long a fast GPU takes for a small pass over that many weights."""
    return 1e-3 + weights / 1.4e12


def graph_rows(weights: int) -> int:
    """The size from which a pass keeps a GPU busy for longer than Python takes to launch it."""
    return max(256, 2**42 // weights)


def can_fuse(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether our own layers are the faster. With AMX, oneDNN's products should be."""
    if device.type == "cuda":
        return True
    features = torch.cpu.get_capabilities()
    if dtype == torch.bfloat16:
        return not features.get("amx_bf16") and bool(features.get("avx2"))
    return dtype == torch.float32 and bool(features.get("avx2"))


def prepare_thread(device: torch.device) -> None:
    """Call it on the thread that will run the device's models, before any of them loads."""
    torch.set_grad_enabled(False)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # Triton 3.9 warns that it will stop fusing a product with a sum unless it is told to.
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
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


@cache
def choose_device(name: str) -> torch.device:
    """`auto` is the first GPU if it works, and otherwise the CPU."""
    if name == "cpu":
        return torch.device("cpu")
    device = torch.device("cuda", int(name.partition(":")[2] or 0))
    if (fault := _fault(device)) is None:
        return device
    if name != "auto":
        raise SetupError(f"device {name} is not available: {fault}")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if any(_DEVICE_FILES.glob("nvidia[0-9]*")) and not is_hidden:
        logger.warning(
            "THE GPU IS NOT USED, so models will run on the CPU and be far slower: %s. "
            "To stop at this fault, set --device cuda; to choose the CPU, set --device cpu.",
            fault,
        )
    return torch.device("cpu")


def _fault(device: torch.device) -> str | None:
    """Why the GPU can't be used. torch may list one that its build has no kernels for."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    try:
        torch.cuda.init()
        if device.index >= (count := torch.cuda.device_count()):
            return f"torch sees {count} CUDA devices"
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        return first_line(error)
    return None


def choose_dtype(name: Dtype, device: torch.device, family: str = "") -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively. Emulated, it is slower than float32."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device) >= (8, 0):
            return torch.bfloat16
        return torch.float32 if family in _WIDE_FAMILIES else torch.float16
    features = torch.cpu.get_capabilities()
    native = any(features.get(feature) for feature in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if native else torch.float32


def spare_bytes(device: torch.device) -> int:
    """The most memory that the device's caches may take together."""
    if device.type != "cuda":
        return psutil.virtual_memory().available // 2
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0]
    # For graphs, activations, and sampling a full step over a large vocabulary.
    working = 2**30 + tuning(device).step_tokens * 2**19
    return max(free - working, free // 2)


def cache_capacity(
    device: torch.device, spare: int, token_bytes: int, context_length: int, gpu_share: float
) -> int:
    """Tokens to cache: that share of a GPU's spare bytes; on a CPU, 640 MiB or a context."""
    token_bytes = max(token_bytes, 1)
    if device.type == "cuda":
        return min(int(spare * gpu_share) // token_bytes, _MAX_CACHE_TOKENS)
    wanted = max(_CPU_CACHE_BYTES // token_bytes, context_length)
    return min(wanted, spare // token_bytes, _MAX_CACHE_TOKENS)
