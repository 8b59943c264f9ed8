"""Compiles each launch that the CUDA operations make, for the given compute capability."""

import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from backends.local.cuda import kernels
from backends.local.cuda.ops import CudaOps
from backends.local.ops import AttentionOptions, Rotation

CAPABILITY = int(sys.argv[1])
SHARED_BYTES = {86: 99 * 2**10, 90: 227 * 2**10}[CAPABILITY]


class Driver:
    """Enough of one for Triton to go through a launch, up to loading the compiled kernel."""

    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class Compiling:
    def __init__(self, kernel):
        self._kernel = kernel

    def __getitem__(self, grid):
        def compile_only(*arguments, **named):
            compiled = self._kernel.run(*arguments, grid=grid, warmup=True, **named)
            assert compiled.metadata.shared <= SHARED_BYTES
            print(self._kernel.__name__)

        return compile_only


triton.runtime.driver.set_active(Driver())
for name in ("attend", "join", "rotate"):
    setattr(kernels, name, Compiling(getattr(kernels, name)))
ops = CudaOps(torch.device("cpu"), torch.bfloat16)
for rows, (size, softcap) in zip((1, 99), [(128, None), (256, 50.0)], strict=True):
    queries, keys = (torch.zeros(rows, heads, size, dtype=ops.dtype) for heads in (32, 8))
    plan = ops.plan(np.arange(rows), [(rows, rows)], 4, is_causal=True)
    ops.attend(queries, keys, keys, plan, AttentionOptions(0.1, softcap=softcap))
    rotation = Rotation(32, None if softcap else keys[0, :2], 1e-6)
    ops.rotate(queries.flatten(1), torch.zeros(rows, size), rotation, (keys, keys), plan.slots)
