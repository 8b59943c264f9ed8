"""The few operations that differ by device. `cpu` and `cuda` each implement them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from backends.local.tiles import Spans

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


class HeadShape(NamedTuple):
    """What an attention kernel is compiled and planned for."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype

    @classmethod
    def of(cls, queries: Tensor, keys: Tensor, values: Tensor) -> "HeadShape":
        return cls(queries.shape[1], keys.shape[1], keys.shape[2], values.shape[2], keys.dtype)

    @property
    def group(self) -> int:
        """How many query heads share each key head."""
        return self.heads // self.key_heads


@dataclass(frozen=True)
class Plan:
    """Which keys each query sees. It is worked out once for all layers."""

    slots: Array
    """The sequences' paths through the cache."""
    tiles: Any
    """The kernel's work, in the device's own form."""
    is_causal: bool = True

    def reach(self, options: AttentionOptions) -> tuple[int, int]:
        """How many places behind itself a query sees, and how many ahead."""
        behind = (options.window or _UNLIMITED) - 1
        return behind, 0 if self.is_causal else behind


@dataclass(frozen=True)
class Rotation:
    """What one layer does to its queries and keys, each of whose heads may be normalised first."""

    heads: int
    scales: Array | None
    """The norms' weights for queries and for keys, shaped (2, size)."""
    epsilon: float


Planner = Callable[[HeadShape], Plan]
Pass = Callable[[Array, Array, Planner], Sequence[Tensor]]
"""From a layout's columns and reads, results that have a row for each read.

If any row of the batch turns to NaN, the first result does too. One that isn't read would
otherwise spoil the cache unseen.
"""
Layers = Callable[[Array, Array, Array, Plan], tuple[Array, Array]]
"""From a batch's states, angles, writes and plan, to its states and the last attention's result."""


class Ops(Protocol):
    """Queries are (rows, heads, size). A cache's keys or values are (slots, key heads, size)."""

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations and the cache."""

    def reserve(self, shape: Sequence[int]) -> Tensor:
        """Room for a cache."""

    def reserve_indices(self, count: int) -> Array:
        """Room for that many numbers of 64 bits."""

    def array(self, tensor: Tensor) -> Array: ...

    def tensor(self, array: Array) -> Tensor: ...

    def indices(self, numbers: np.ndarray) -> Array: ...

    def plan(self, slots: Array, spans: Spans, shape: HeadShape, *, is_causal: bool) -> Plan: ...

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
