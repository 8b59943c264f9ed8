"""What is done to each row between the matrix products."""

import math
from typing import Any

import numpy as np

from backends.local.cpu.blocks import Pointer
from backends.local.cpu.compiling import body, kernel, part
from backends.local.cpu.simd import WIDTH, at, fma, lane_sum, load, splat, store
from backends.local.cpu.steps import claim, write_step

_ROWS_A_TASK = 16


@kernel
def normalise(step: np.ndarray, *arguments: Any) -> None:
    write_step(at(step, 0), _normalise_rows, arguments)


@kernel
def rotate(step: np.ndarray, *arguments: Any) -> None:
    write_step(at(step, 0), _rotate_rows, arguments)


@part
def _next_rows(step: Pointer, rows: int) -> range:
    first = claim(step, -(-rows // _ROWS_A_TASK)) * _ROWS_A_TASK
    return range(first, min(rows, first + _ROWS_A_TASK))


@body
def _normalise_rows(
    step: Pointer,
    states: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    result: np.ndarray,
    epsilon: float,
) -> None:
    """With an empty bias, RMSNorm. With one, BERT's LayerNorm, which also replaces the states."""
    size = states.shape[1]
    rows = _next_rows(step, len(states))
    while len(rows):
        for row in rows:
            _normalise(at(states, row * size), size, weight, bias, epsilon, at(result, row * size))
        rows = _next_rows(step, len(states))


@part
def _normalise(
    own: Pointer, size: int, weight: np.ndarray, bias: np.ndarray, epsilon: float, result: Pointer
) -> None:
    if bias.size:
        total = splat(0)
        for index in range(0, size, WIDTH):
            total = total + load(own, index, size - index)
        mean = splat(lane_sum(total) / size)
        for index in range(0, size, WIDTH):
            store(own, index, size - index, load(own, index, size - index) - mean)
    factor = splat(_inverse_rms(own, size, epsilon))
    for index in range(0, size, WIDTH):
        left = size - index
        value = load(own, index, left) * factor * load(at(weight, 0), index, left)
        if bias.size:
            value = value + load(at(bias, 0), index, left)
            store(own, index, left, value)
        store(result, index, left, value)


@part
def _inverse_rms(values: Pointer, size: int, epsilon: float) -> float:
    total = splat(0)
    for index in range(0, size, WIDTH):
        value = load(values, index, size - index)
        total = fma(value, value, total)
    return 1 / math.sqrt(lane_sum(total) / size + epsilon)


@body
def _rotate_rows(
    step: Pointer,
    projected: np.ndarray,
    angles: np.ndarray,
    scales: np.ndarray,
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    writes: np.ndarray,
    epsilon: float,
) -> None:
    heads, key_heads, size = queries.shape[1], keys.shape[1], keys.shape[2]
    rows = _next_rows(step, len(projected))
    while len(rows):
        for row in rows:
            own, angle = at(projected, row * projected.shape[1]), at(angles, row * size)
            slot = at(writes, 0)[row] * key_heads * size
            for head in range(heads + key_heads):
                target, scale = at(queries, (row * heads + head) * size), at(scales, 0)
                if head >= heads:
                    target, scale = at(keys, slot + (head - heads) * size), at(scales, size)
                _rotate(at(own, head * size), size, angle, scale, scales.size > 0, epsilon, target)
            for index in range(0, key_heads * size, WIDTH):
                left = key_heads * size - index
                value = load(own, (heads + key_heads) * size + index, left)
                store(at(values, slot), index, left, value)
        rows = _next_rows(step, len(projected))


@part
def _rotate(
    head: Pointer,
    size: int,
    angles: Pointer,
    scale: Pointer,
    is_normalised: bool,
    epsilon: float,
    target: Pointer,
) -> None:
    half, factor = size // 2, splat(_inverse_rms(head, size, epsilon) if is_normalised else 1.0)
    for index in range(0, half, WIDTH):
        left = half - index
        one, other = load(head, index, left), load(head, half + index, left)
        if is_normalised:
            one = one * factor * load(scale, index, left)
            other = other * factor * load(scale, half + index, left)
        cosine, sine = load(angles, index, left), load(angles, half + index, left)
        store(target, index, left, one * cosine - other * sine)
        store(target, half + index, left, other * cosine + one * sine)
