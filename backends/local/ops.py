"""The few operations that differ by device. `cpu` and `cuda` each implement them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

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


Spans = Sequence[tuple[int, int]]
"""Each one's count of rows, and the length of its path among the slots."""


class Tile(NamedTuple):
    """Neighbouring queries of one span. The heads that share a key head count as consecutive."""

    first: int
    queries: int
    path: int
    """Where the span's path starts among the slots."""
    length: int
    shift: int
    """What turns a row of the batch into a position on the path."""


def cut_tiles(spans: Spans, group: int, width: int) -> list[Tile]:
    """One kernel's tasks, of up to `width` queries. `group` query heads share each key head."""
    tiles = []
    row = path = 0
    for rows, length in spans:
        first, end = row * group, (row + rows) * group
        # The longest go first, so that threads end together.
        tiles += [
            Tile(start, min(width, end - start), path, length, length - rows - row)
            for start in reversed(range(first, end, width))
        ]
        row, path = row + rows, path + length
    return tiles


@dataclass(frozen=True)
class Rotation:
    """What one layer does to its queries and keys, each of whose heads may be normalised first."""

    heads: int
    scales: Array | None
    """The norms' weights for queries and for keys, shaped (2, size)."""
    epsilon: float


Logits = Callable[[Array, Array, Plan], Tensor]
"""From a layout's columns and reads, in float32. It never waits, so a graph can capture it."""
Layers = Callable[[Array, Array, Array, Plan], tuple[Array, Array]]
"""From a batch's states, angles, writes and plan, to its states and the last attention's result."""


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

    def plan(self, slots: np.ndarray, spans: Spans, group: int, *, is_causal: bool) -> Plan: ...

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

    def repeatable(self, layers: Layers) -> Layers:
        """The same function, at less cost for each call. Its results hold until the next one.

        It may do nothing but call these operations, and only the next of them may read a result.
        """


def ops_for(device: torch.device, dtype: torch.dtype) -> Ops:
    """Call it on the device's thread. Each device's compiler is imported only if it is used."""
    if device.type == "cpu":
        from backends.local.cpu.ops import CpuOps

        return CpuOps(dtype)
    from backends.local.cuda.ops import CudaOps

    return CudaOps(device, dtype)
