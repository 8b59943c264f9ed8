"""The few operations that differ by device. `cpu` and `cuda` each implement them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

Array = Any
"""Contiguous values in the form that the device's kernels take at least cost."""

_UNLIMITED = 2**30


class Finish(IntEnum):
    """What a linear layer does with its product."""

    PLAIN = 0
    GATED = 1
    """SiLU of the first half of the outputs, times the second half."""
    GELU = 2
    ADDED = 3
    """Adds it to the residual stream, in place."""
    FLOAT32 = 4


class Linear(Protocol):
    def __call__(self, inputs: Array, residual: Array | None = None) -> Array: ...


@dataclass(frozen=True, slots=True)
class AttentionOptions:
    scale: float
    window: int | None = None
    softcap: float | None = None


@dataclass(frozen=True)
class Plan:
    """Which keys each query sees. It is worked out once for all layers."""

    slots: Array
    """Each sequence's path through the cache, end to end."""
    tiles: Array
    width: int
    is_causal: bool = True

    def reach(self, options: AttentionOptions) -> tuple[int, int]:
        """How many places behind itself a query sees, and how many ahead."""
        behind = (options.window or _UNLIMITED) - 1
        return behind, 0 if self.is_causal else behind


def cut_tiles(spans: Sequence[tuple[int, int]], group: int, width: int) -> np.ndarray:
    """Cuts each span, which is its count of rows and its path's length, into one kernel's tasks.

    The `group` query heads that share a key head count as consecutive queries. A tile is up to
    `width` of them, as: the first, their count, where the path starts among the slots, its length,
    and what turns a row of the batch into a position on the path.
    """
    tiles = []
    row = path = 0
    for rows, length in spans:
        first, end = row * group, (row + rows) * group
        # The longest go first, so that threads end together.
        tiles += [
            (start, min(width, end - start), path, length, length - rows - row)
            for start in reversed(range(first, end, width))
        ]
        row, path = row + rows, path + length
    return np.array(tiles, np.int64)


@dataclass(frozen=True)
class Rotation:
    """What one layer does to its queries and keys, each of whose heads may be normalised first."""

    heads: int
    scales: Array | None
    """The norms' weights for queries and for keys, shaped (2, size)."""
    epsilon: float


class Ops(Protocol):
    """Queries are (rows, heads, size). A cache's keys or values are (slots, key heads, size)."""

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations and the cache."""

    def reserve(self, shape: Sequence[int]) -> Tensor:
        """Room for a cache."""

    def array(self, tensor: Tensor) -> Array: ...

    def tensor(self, array: Array) -> Tensor: ...

    def indices(self, numbers: np.ndarray) -> Array: ...

    def tile_width(self, queries: int) -> int:
        """For a batch whose longest span has this many."""

    def attend(
        self, queries: Array, keys: Array, values: Array, plan: Plan, options: AttentionOptions
    ) -> Array: ...

    def wide(self, tensor: Tensor) -> Array:
        """In the precision of the residual stream, and of a norm's weights."""

    def linear(self, weight: Tensor, bias: Tensor | None, finish: Finish) -> Linear: ...

    def rms_norm(self, residual: Array, weight: Array, epsilon: float) -> Array: ...

    def rotate(
        self,
        projected: Array,
        angles: Array,
        rotation: Rotation,
        cache: tuple[Array, Array],
        writes: Array,
    ) -> Array:
        """From each row's queries, keys and values, returns the first and stores the others.

        `angles` is (rows, size) in float32: the cosines, and then the sines.
        """


def make_plan(
    ops: Ops, slots: np.ndarray, spans: Sequence[tuple[int, int]], group: int, *, is_causal: bool
) -> Plan:
    width = ops.tile_width(group * max(rows for rows, _ in spans))
    return Plan(ops.indices(slots), ops.indices(cut_tiles(spans, group, width)), width, is_causal)


def ops_for(device: torch.device, dtype: torch.dtype) -> Ops:
    """Call it on the device's thread. Each device's compiler is imported only if it is used."""
    if device.type == "cpu":
        from backends.local.cpu.ops import CpuOps

        return CpuOps(dtype)
    from backends.local.cuda.ops import CudaOps

    return CudaOps(device, dtype)
