"""The CPU's counterpart of CUDA graphs: a small batch's kernel calls are recorded, then replayed.

Such a batch is bound by reading the weights, and memory would idle while Python made each call.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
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
    def __init__(self) -> None:
        self.steps = [np.zeros(STEP_WORDS, np.int64)]
        self._pairs: dict[object, deque[np.ndarray]] = {}

    def rows(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Only the next call reads a result, so two arrays of each kind can take turns."""
        if (kind := (shape, np.dtype(dtype))) not in self._pairs:
            self._pairs[kind] = deque(rows_of(*kind) for _ in range(2))
        self._pairs[kind].rotate()
        return self._pairs[kind][0]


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
            self._tape.steps.append(np.zeros(STEP_WORDS, np.int64))
            kernel(self._tape.steps[-1], *arguments)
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


class _Recording:
    """The steps hold bare addresses, so this keeps alive the inputs and results that they use."""

    def __init__(
        self, launcher: Launcher, layers: Layers, rows: list[np.ndarray], plan: Plan, room: int
    ) -> None:
        self.inputs = [rows_of(each.shape, each.dtype) for each in (*rows, plan.tiles)]
        self.inputs.append(np.empty(room, np.int64))
        states, angles, writes, tiles, slots = self.inputs
        with launcher.recording() as self._tape:
            self.results = layers(states, angles, writes, replace(plan, slots=slots, tiles=tiles))
        self.steps = np.stack(
            self._tape.steps, out=rows_of((len(self._tape.steps), STEP_WORDS), np.int64)
        )
        self._tape.steps.clear()


class Replayed:
    def __init__(self, launcher: Launcher, layers: Layers) -> None:
        self._launcher, self._layers = launcher, layers
        self._recordings: LRUCache[tuple[int, int, int], _Recording] = LRUCache(_KEPT_TAPES)

    def __call__(
        self, states: np.ndarray, angles: np.ndarray, writes: np.ndarray, plan: Plan
    ) -> tuple[np.ndarray, np.ndarray]:
        if len(states) > _MOST_ROWS:
            return self._layers(states, angles, writes, plan)
        rows, room = [states, angles, writes], 4 ** -(-len(plan.slots).bit_length() // 2)
        if (key := (len(states), len(plan.tiles), room)) not in self._recordings:
            self._recordings[key] = _Recording(self._launcher, self._layers, rows, plan, room)
        recording = self._recordings[key]
        for own, given in zip(recording.inputs, (*rows, plan.tiles, plan.slots), strict=True):
            own[: len(given)] = given
        play(self._launcher.threads, recording.steps)
        return recording.results
