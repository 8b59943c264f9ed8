"""Chooses a device's kernels. Each compiler is imported only if its device is used."""

from collections.abc import Callable

import torch
from torch import Tensor

from backends.local import parity
from backends.local.cpu import drawing
from backends.local.ops import Ops
from backends.local.sampling import Drawing


def ops_for(device: torch.device, dtype: torch.dtype) -> Ops:
    """The device's operations. Call it on the device's thread, with a fallback around it."""
    if device.type == "cpu":
        from backends.local.cpu.ops import CpuOps

        return CpuOps(dtype)
    from backends.local.cuda.ops import CudaOps

    return CudaOps(device, dtype)


def drawing_for(device: torch.device, example: Callable[[], Tensor]) -> Drawing:
    """The fastest way that proves right to draw tokens from logits like the example's."""
    # A plug-in may return its logits on the CPU, wherever it runs.
    if device.type == "cuda" and not (logits := example()).is_cpu:
        with parity.attempt("Drawing tokens on the CPU, which is slower"):
            from backends.local.cuda.drawing import check, draw_tokens

            check(logits)
            return draw_tokens
    return drawing.draw_tokens
