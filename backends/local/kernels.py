"""Attention for single query rows on a CPU, read straight from the cache's slots."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, cast

import numba
import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16)

# Enough to vectorise the sums, while NaN and infinity keep their meaning.
_FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}


@intrinsic  # type: ignore[untyped-decorator]
def _widen(typing_context: Any, element: Any) -> Any:
    """An element as float32. numba has no bfloat16, so those arrive as their 16 bits."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if element == types.float32:
            return arguments[0]
        word = context.get_value_type(types.uint32)
        bits = builder.shl(builder.zext(arguments[0], word), word(16))
        return builder.bitcast(bits, context.get_value_type(types.float32))

    return types.float32(element), generate


@cache
def _kernel(group: int, key_size: int, value_size: int) -> Callable[..., None]:
    """The sizes are constants to the compiler, which unrolls the loops over them."""

    def attend(
        queries: np.ndarray,
        keys: np.ndarray,
        values: np.ndarray,
        slots: np.ndarray,
        bounds: np.ndarray,
        scale: float,
        softcap: float,
        result: np.ndarray,
    ) -> None:
        rows = len(bounds)
        # Heads outermost: threads then get equal shares of long and short sequences.
        for task in numba.prange(len(keys) * rows):
            head, row = np.int64(task) // rows, np.int64(task) % rows
            first, count = bounds[row, 0], bounds[row, 1] - bounds[row, 0]
            query = np.empty((group, key_size), np.float32)
            weights = np.empty((group, count), np.float32)
            mixed = np.empty((group, value_size), np.float32)
            for member in range(group):
                for i in range(key_size):
                    query[member, i] = _widen(queries[row, head * group + member, i]) * scale
                for i in range(value_size):
                    mixed[member, i] = 0

            for position in range(count):
                slot = np.uint64(slots[first + position])
                for member in range(group):
                    score = np.float32(0)
                    for i in range(key_size):
                        score += query[member, i] * _widen(keys[head, slot, i])
                    weights[member, position] = score

            for member in range(group):
                peak, total = np.float32(-np.inf), np.float32(0)
                for position in range(count):
                    if softcap:
                        capped = softcap * math.tanh(weights[member, position] / softcap)
                        weights[member, position] = capped
                    peak = max(peak, weights[member, position])
                for position in range(count):
                    weights[member, position] = math.exp(weights[member, position] - peak)
                    total += weights[member, position]
                for position in range(count):
                    weights[member, position] /= total

            for position in range(count):
                slot = np.uint64(slots[first + position])
                for member in range(group):
                    weight = weights[member, position]
                    for i in range(value_size):
                        mixed[member, i] += weight * _widen(values[head, slot, i])

            for member in range(group):
                for i in range(value_size):
                    result[row, head * group + member, i] = mixed[member, i]

    # Without OpenMP, numba's own threads would fight torch's for the cores.
    is_parallel = numba.threading_layer() == "omp"
    attend.__qualname__ += f"_{is_parallel}"  # The cache on disk doesn't tell the two apart.
    kernel = numba.njit(attend, parallel=is_parallel, nogil=True, fastmath=_FAST_MATH)
    with suppress(RuntimeError):  # There may be no folder to write to.
        kernel.enable_caching()
    return cast(Callable[..., None], kernel)


def share_threads() -> None:
    """Gives numba torch's thread count. They use one OpenMP team, which is costly to resize."""
    count = torch.get_num_threads()
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)


def as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def paged_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: np.ndarray,
    bounds: np.ndarray,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """Row `r` of the queries attends to `slots[bounds[r, 0] : bounds[r, 1]]`.

    queries: (rows, heads, size); keys and values: (key heads, capacity, size).
    """
    rows, heads, key_size = queries.shape
    result = np.empty((rows, heads, values.shape[2]), np.float32)
    attend = _kernel(heads // keys.shape[0], key_size, values.shape[2])
    arrays = as_array(queries.contiguous()), as_array(keys), as_array(values)
    attend(*arrays, slots, bounds, float(scale), float(softcap or 0), result)
    return torch.from_numpy(result).to(queries.dtype)
