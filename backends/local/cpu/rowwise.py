"""What is done to each row between the matrix products."""

import math

import numba
import numpy as np

from backends.local.cpu.blocks import Pointer, body, kernel, part
from backends.local.cpu.simd import WIDTH, at, fma, lane_sum, load, splat, store


@kernel
def normalise(
    states: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: float, result: np.ndarray
) -> None:
    """With an empty bias, RMSNorm. With one, BERT's LayerNorm, which also replaces the states."""
    for row in numba.prange(len(states)):
        _normalise(states, weight, bias, epsilon, result, numba.int64(row))


@body
def _normalise(
    states: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    epsilon: float,
    result: np.ndarray,
    row: int,
) -> None:
    size = states.shape[1]
    own = at(states, row * size)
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
        store(at(result, row * size), index, left, value)


@part
def _inverse_rms(values: Pointer, size: int, epsilon: float) -> float:
    total = splat(0)
    for index in range(0, size, WIDTH):
        value = load(values, index, size - index)
        total = fma(value, value, total)
    return 1 / math.sqrt(lane_sum(total) / size + epsilon)


@kernel
def rotate(
    projected: np.ndarray,
    angles: np.ndarray,
    scales: np.ndarray,
    epsilon: float,
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    writes: np.ndarray,
) -> None:
    for row in numba.prange(len(projected)):
        _rotate(projected, angles, scales, epsilon, queries, keys, values, writes, numba.int64(row))


@body
def _rotate(
    projected: np.ndarray,
    angles: np.ndarray,
    scales: np.ndarray,
    epsilon: float,
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    writes: np.ndarray,
    row: int,
) -> None:
    heads, key_heads, size = queries.shape[1], keys.shape[1], keys.shape[2]
    own, angle, half = at(projected, row * projected.shape[1]), at(angles, row * size), size // 2
    slot = at(writes, 0)[row] * key_heads * size
    for head in range(heads + key_heads):
        source, is_key = at(own, head * size), head >= heads
        target = (
            at(keys, slot + (head - heads) * size)
            if is_key
            else at(queries, (row * heads + head) * size)
        )
        factor = splat(_inverse_rms(source, size, epsilon) if scales.size else 1.0)
        for index in range(0, half, WIDTH):
            left = half - index
            one, other = load(source, index, left), load(source, half + index, left)
            if scales.size:
                scale = at(scales, is_key * size + index)
                one = one * factor * load(scale, 0, left)
                other = other * factor * load(scale, half, left)
            cosine, sine = load(angle, index, left), load(angle, half + index, left)
            store(target, index, left, one * cosine - other * sine)
            store(target, half + index, left, other * cosine + one * sine)
    for index in range(0, key_heads * size, WIDTH):
        left = key_heads * size - index
        store(at(values, slot), index, left, load(own, (heads + key_heads) * size + index, left))
