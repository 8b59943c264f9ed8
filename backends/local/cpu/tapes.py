"""The CPU's counterpart of CUDA graphs: a small batch's kernel calls are recorded, then replayed.

Such a batch is bound by reading the weights, and memory would idle while Python made each call.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import DTypeLike

from backends.local.cpu.memory import rows_of
from backends.local.cpu.steps import STEP_WORDS, play
from backends.local.ops import Layers, Plan

_MOST_ROWS = 32
_KEPT_TAPES = 96


class Tape:
    """Steps hold bare addresses, so it keeps alive the results that they write."""

    def __init__(self) -> None:
        self._steps = [np.zeros(STEP_WORDS, np.int64)]
        self._pairs: dict[object, deque[np.ndarray]] = {}

    def rows(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Only the next call reads a result, so two arrays of each kind can take turns."""
        if (kind := (shape, np.dtype(dtype))) not in self._pairs:
            self._pairs[kind] = deque(rows_of(*kind) for _ in range(2))
        self._pairs[kind].rotate()
        return self._pairs[kind][0]

    def new_step(self) -> np.ndarray:
        self._steps.append(np.zeros(STEP_WORDS, np.int64))
        return self._steps[-1]

    @cached_property
    def steps(self) -> np.ndarray:
        """As `play` takes them. The tape is then complete."""
        steps, self._steps = self._steps, []
        return np.stack(steps, out=rows_of((len(steps), STEP_WORDS), np.int64))


class Launcher:
    """Runs each kernel at once, unless it is recording."""

    def __init__(self) -> None:
        self.threads = torch.get_num_threads()
        self._single = rows_of((2, STEP_WORDS), np.int64)
        self._tape: Tape | None = None

    def rows(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Room for the next kernel's result."""
        return (self._tape.rows if self._tape else rows_of)(shape, dtype)

    def run(self, kernel: Callable[..., None], *arguments: Any) -> None:
        if self._tape:
            kernel(self._tape.new_step(), *arguments)
        else:
            kernel(self._single[1], *arguments)
            play(self.threads, self._single)

    @contextmanager
    def recording(self) -> Iterator[Tape]:
        self._tape = Tape()
        try:
            yield self._tape
        finally:
            self._tape = None


@dataclass(frozen=True)
class _Recording:
    tape: Tape
    inputs: list[np.ndarray]
    results: tuple[np.ndarray, np.ndarray]


class Replayed:
    """Copies each batch into the inputs of the recording that has its size.

    The slots of every plan must be the same array.
    """

    def __init__(self, launcher: Launcher, layers: Layers) -> None:
        self._launcher, self._layers = launcher, layers
        self._recordings: LRUCache[tuple[int, int], _Recording] = LRUCache(_KEPT_TAPES)

    def __call__(
        self, states: np.ndarray, angles: np.ndarray, writes: np.ndarray, plan: Plan
    ) -> tuple[np.ndarray, np.ndarray]:
        if len(states) > _MOST_ROWS:
            return self._layers(states, angles, writes, plan)
        given = states, angles, writes, plan.tiles
        if (size := (len(states), len(plan.tiles))) not in self._recordings:
            self._recordings[size] = self._record(given, plan)
        recording = self._recordings[size]
        for own, values in zip(recording.inputs, given, strict=True):
            own[:] = values
        play(self._launcher.threads, recording.tape.steps)
        return recording.results

    def _record(self, like: Sequence[np.ndarray], plan: Plan) -> _Recording:
        states, angles, writes, tiles = inputs = [rows_of(each.shape, each.dtype) for each in like]
        plan = replace(plan, tiles=tiles)
        with self._launcher.recording() as tape:
            return _Recording(tape, inputs, self._layers(states, angles, writes, plan))
