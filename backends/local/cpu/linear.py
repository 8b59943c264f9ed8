"""A linear layer whose weights are packed once, with what follows it done in the same pass.

A row's result doesn't depend on the other rows, to the last bit.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from backends.local.cpu.blocks import BLOCK, ROWS, Pointer, Strip, exp, gelu, multiply
from backends.local.cpu.compiling import body, kernel, part
from backends.local.cpu.memory import Arena
from backends.local.cpu.simd import (
    WIDTH,
    at,
    load,
    per_word,
    prefetch,
    scratch,
    splat,
    store,
)
from backends.local.cpu.steps import claim, write_step
from backends.local.cpu.tapes import Launcher
from backends.local.ops import Finish

# A block of input rows stays in the second-level cache while the weights stream past it.
_INPUT_BYTES = 192 * 2**10
_FEW_ROWS = 3
_NEAR_WORDS = 1024
_TWO_BLOCKS = 2 * BLOCK
_GATED, _GELU, _ADDED = int(Finish.GATED), int(Finish.GELU), int(Finish.ADDED)
_UNUSED = np.empty((0, 0), np.float32)


class CpuLinear:
    def __init__(
        self, weight: Tensor, bias: Tensor | None, finish: Finish, launcher: Launcher, memory: Arena
    ) -> None:
        halves = 2 if finish is Finish.GATED else 1
        self._width, self._depth = len(weight) // halves, weight.shape[1]
        self._finish, self._launcher = int(finish), launcher
        self._weights = _panels(weight.contiguous().view(torch.float32), halves, memory)
        bias = torch.zeros(len(weight)) if bias is None else bias.float()
        self._bias = _panels(bias[:, None], halves, memory)

    def __call__(self, inputs: np.ndarray, residual: np.ndarray | None = None) -> np.ndarray:
        shape, finish = (len(inputs), self._width), self._finish
        narrow, wide = inputs, _UNUSED
        if residual is not None:
            result = wide = residual
        elif finish == Finish.FLOAT32:
            result = wide = self._launcher.rows(shape, np.float32)
        else:
            result = narrow = self._launcher.rows(shape, inputs.dtype)
        if (inputs.shape[1], result.shape) != (self._depth, shape):  # The kernel checks no bounds.
            raise ValueError(f"a layer of {self._depth} inputs got {inputs.shape}")
        arrays = inputs, self._weights, self._bias, narrow, wide
        self._launcher.run(_linear, *arrays, self._width, finish, self._launcher.threads)
        return result


def _panels(words: Tensor, halves: int, memory: Arena) -> np.ndarray:
    """From (outputs, depth) to (panels, depth, WIDTH). The halves' panels alternate."""
    words = words.detach().unflatten(0, (halves, -1))
    if spare := -words.shape[1] % WIDTH:
        words = torch.nn.functional.pad(words, (0, 0, 0, spare))
    panels = words.unflatten(1, (-1, WIDTH)).permute(1, 0, 3, 2)
    return memory.take(panels.shape, torch.float32).copy_(panels).flatten(0, 1).numpy()


@kernel
def _linear(step: np.ndarray, *arguments: Any) -> None:
    write_step(at(step, 0), _work, arguments)


@body
def _work(
    step: Pointer,
    inputs: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    narrow: np.ndarray,
    wide: np.ndarray,
    width: int,
    finish: int,
    threads: int,
) -> None:
    """The result goes to `wide`, which is float32, or to `narrow` if that is empty."""
    rows, columns = inputs.shape
    left = at(inputs, 0)
    depth, halves = columns // per_word(left), 2 if finish == _GATED else 1
    row_blocks = -(-rows * depth * 4 // _INPUT_BYTES)
    if row_blocks > 1:  # With an even count, two threads share no block.
        row_blocks += row_blocks % 2
    is_streamed = rows <= ROWS  # Each weight is then read once.
    block_rows = -(-rows // (row_blocks * ROWS)) * ROWS
    # With more shares than threads, one that is held up delays the others little. But each share
    # starts with a wait for memory, which a few rows' work doesn't hide.
    panels, shares = len(weights) // halves, threads * (1 if rows <= 2 * ROWS else 6)
    starts, sums = scratch(np.int64, ROWS), scratch(np.float32, _TWO_BLOCKS)
    while True:
        task = claim(step, row_blocks * shares)
        if task >= row_blocks * shares:
            return
        first, share = task // shares * block_rows, task % shares
        last = min(rows, first + block_rows)
        # The next panel is fetched evenly over the time that this one takes.
        pace = -(-4 * BLOCK // max(ROWS, last - first))
        for panel in range(panels * share // shares, panels * (share + 1) // shares):
            offsets, count = at(bias, panel * halves * WIDTH), width - panel * WIDTH
            for top in range(first, last, ROWS):
                for row in range(ROWS):
                    starts[row] = min(top + row, last - 1) * columns
                    place = (top + row) * width + panel * WIDTH
                    if wide.size:
                        prefetch(at(wide, place), 0)
                        prefetch(at(wide, place), 2 * WIDTH)
                    else:
                        prefetch(at(narrow, place), 0)
                distance = halves * depth * WIDTH + (top - first) // ROWS * depth * pace // 4
                if is_streamed:  # Bound by memory, it can't afford to fetch another's share.
                    distance = _NEAR_WORDS
                for half in range(halves):
                    right = at(weights, (panel * halves + half) * depth * WIDTH)
                    ahead = at(right, distance)
                    own = at(sums, half * BLOCK)
                    if last - top <= _FEW_ROWS:
                        _multiply_few(left, starts, right, depth, own, ahead, pace, is_streamed)
                    else:
                        _multiply_all(left, starts, right, depth, own, ahead, pace, is_streamed)
                for row in range(min(ROWS, last - top)):
                    place = (top + row) * width + panel * WIDTH
                    value = _activated(at(sums, row * WIDTH), offsets, finish, per_word(left) == 2)
                    if finish == _ADDED:
                        value = value + load(at(wide, 0), place, count)
                    if wide.size:
                        store(at(wide, 0), place, count, value)
                    else:
                        store(at(narrow, 0), place, count, value)


@body
def _multiply_all(
    left: Pointer,
    starts: Pointer,
    right: Pointer,
    depth: int,
    sums: Pointer,
    ahead: Pointer,
    pace: int,
    is_streamed: bool,
) -> None:
    multiply(left, starts, 1, right, depth, sums, ahead, pace, is_streamed, ROWS, WIDTH)


@body
def _multiply_few(
    left: Pointer,
    starts: Pointer,
    right: Pointer,
    depth: int,
    sums: Pointer,
    ahead: Pointer,
    pace: int,
    is_streamed: bool,
) -> None:
    multiply(left, starts, 1, right, depth, sums, ahead, pace, is_streamed, _FEW_ROWS, WIDTH)


@part
def _activated(sums: Pointer, bias: Pointer, finish: int, is_rough: bool) -> Strip:
    value = load(sums, 0, WIDTH) + load(bias, 0, WIDTH)
    if finish == _GATED:
        other = load(sums, BLOCK, WIDTH) + load(bias, WIDTH, WIDTH)
        return value * other / (splat(1) + exp(splat(0) - value))
    return gelu(value, is_rough) if finish == _GELU else value
