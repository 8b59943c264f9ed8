"""Compiles each launch for one GPU, and prints each kernel's name and its shared memory.

python -m tests.cuda.compile_kernels CAPABILITY SHARED_BYTES DTYPE:HEAD_SIZE...
"""

import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from backends.base import Sampling
from backends.local.cuda import drawing, ops
from backends.local.ops import AttentionOptions, Finish, HeadShape, Rotation
from backends.local.sampling import Draw
from backends.local.tiles import spans_of


def compile_only(capability, shared_bytes):
    """Lets Triton go through each launch up to loading the kernel, on tensors of the CPU."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compiled(kernel, *arguments, **named):
        result = run(kernel, *arguments, **named | {"warmup": True})
        print(kernel.__name__, result.metadata.shared)

    triton.JITFunction.run = compiled
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(
        multi_processor_count=100, shared_memory_per_block_optin=shared_bytes
    )
    ops._check_attention = lambda *_: None


def launch_layer(dtype, size):
    """Heads of 256 go with a softcap and no norms, as in Gemma 2."""
    cuda, is_gemma = ops.CudaOps(torch.device("cpu"), dtype), size == 256
    queries, keys = (torch.zeros(100, heads, size, dtype=dtype) for heads in (32, 8))
    spans, shape = spans_of([1, 99], [1, 99]), HeadShape.of(queries, keys, keys)
    plan = cuda.plan(cuda.indices(np.arange(100)), spans, shape, is_causal=True)
    cuda.attend(queries, keys, keys, plan, AttentionOptions(0.1, softcap=50.0 * is_gemma))
    rotation = Rotation(32, None if is_gemma else keys[0, :2], 1e-6)
    cuda.rotate(queries.flatten(1), torch.zeros(100, size), rotation, (keys, keys), plan.slots)
    cuda.linear(keys[0], None, Finish.GATED)(queries[0])


if __name__ == "__main__":
    compile_only(*map(int, sys.argv[1:3]))
    for name, _, size in (each.partition(":") for each in sys.argv[3:]):
        launch_layer(getattr(torch, name), int(size))
    drawing.draw_tokens(torch.zeros(1, 151_936), [Draw(0, Sampling())])
