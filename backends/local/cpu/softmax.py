"""Attention for one strip of queries over one block of keys: a step of the running softmax.

Each lane is one query, so nothing is summed across lanes.
"""

import numpy as np

from backends.local.cpu.blocks import (
    BLOCK,
    LOG2_E,
    ROWS,
    Pointer,
    exp,
    larger,
    multiply,
    rough_exp2,
)
from backends.local.cpu.compiling import body, part
from backends.local.cpu.memory import CACHE_LINE
from backends.local.cpu.simd import (
    WIDTH,
    as_words,
    at,
    fma,
    if_less,
    load,
    per_word,
    prefetch,
    rounded,
    scratch,
    splat,
    store,
    viewed,
)

KEYS = 64
# For each lane: its first and last key, its best score and its sum of weights so far, and what the
# last block has scaled those by.
FIRST, LAST, PEAK, TOTAL, _FACTOR, LANE_FIELDS = range(0, 6 * WIDTH, WIDTH)
_KEY_STRIPS = KEYS * WIDTH
# This few queries, as in decoding, need only one of a strip's two registers.
_HALF, _HALF_ROWS = WIDTH // 2, ROWS // 2


@part
def take_block(
    keys: Pointer,
    values: Pointer,
    shape: tuple[int, int, int],
    path: Pointer,
    start: int,
    end: int,
    turned: Pointer,
    lanes: Pointer,
    mixed: Pointer,
    count: int,
    is_masked: bool,
    scale: float,
    softcap: float,
) -> None:
    """Folds the keys from `start` on, up to KEYS and short of `end`, into the first `count` lanes.

    `shape` is the cache's: its heads, and the sizes of a key and of a value. Unless `is_masked`,
    every lane sees all KEYS.
    """
    heads, size, value_size = shape
    block, length, scores = (
        at(path, start),
        min(KEYS, end - start),
        scratch(np.float32, _KEY_STRIPS),
    )
    for top in range(0, length, ROWS):
        if count <= _HALF:
            _fetch(values, block, top, length, heads, value_size)
            _fetch(keys, block, top + 2 * ROWS, end - start, heads, size)
        _score(
            keys, at(block, top), length - top, heads, size, turned, at(scores, top * WIDTH), count
        )
    if count <= _HALF:
        _weigh(scores, start, length, lanes, count, is_masked, scale, softcap, keys, _HALF)
    else:
        _weigh(scores, start, length, lanes, count, is_masked, scale, softcap, keys, WIDTH)
    _mix(scores, values, block, length, heads, value_size, count, at(lanes, _FACTOR), mixed)


@part
def _fetch(cache: Pointer, path: Pointer, first: int, end: int, heads: int, size: int) -> None:
    """Sequences that grow side by side have scattered slots, which the hardware can't foresee."""
    for key in range(first, min(first + ROWS, end)):
        for byte in range(0, size * 4 // per_word(cache), CACHE_LINE):
            prefetch(at(cache, path[key] * heads * size), byte)


@body
def _score(
    keys: Pointer,
    path: Pointer,
    left: int,
    heads: int,
    size: int,
    turned: Pointer,
    scores: Pointer,
    count: int,
) -> None:
    starts, depth = scratch(np.int64, ROWS), size // per_word(keys)
    for row in range(ROWS):
        starts[row] = path[min(row, left - 1)] * heads * size
    if count <= _HALF:
        multiply(keys, starts, 1, turned, depth, scores, scores, 0, False, ROWS, _HALF)
    else:
        multiply(keys, starts, 1, turned, depth, scores, scores, 0, False, ROWS, WIDTH)


@part
def _weigh(
    scores: Pointer,
    start: int,
    length: int,
    lanes: Pointer,
    count: int,
    is_masked: bool,
    scale: float,
    softcap: float,
    like: Pointer,
    width: int,
) -> None:
    """The scores become weights, as words, in place."""
    step, factor = per_word(like), splat(softcap if softcap else scale)
    words = -(-length // step)
    if softcap:
        for key in range(length):
            grown = exp(load(scores, key * WIDTH, width) * splat(2 * scale / softcap))
            store(scores, key * WIDTH, width, splat(1) - splat(2) / (grown + splat(1)))
    if is_masked:
        first, last, hidden = load(lanes, FIRST, width), load(lanes, LAST, width), splat(-np.inf)
        for key in range(words * step):
            position, score = splat(start + key), load(scores, key * WIDTH, width)
            score = if_less(last, position, hidden, if_less(position, first, hidden, score))
            store(scores, key * WIDTH, width, score)
    peak = before = load(lanes, PEAK, width)
    for key in range(length):
        peak = larger(peak, load(scores, key * WIDTH, width))
    total, to_base_two = splat(0), factor * splat(LOG2_E)
    for word in range(words):
        one = load(scores, word * step * WIDTH, width) - peak
        if step == 2:
            other = load(scores, (word * step + 1) * WIDTH, width) - peak
            one = rounded(rough_exp2(one * to_base_two))
            other = rounded(rough_exp2(other * to_base_two))
        else:
            one, other = exp(one * factor), splat(0)
        store(scores, word * WIDTH, width, as_words(like, one, other))
        total = total + (one + other)
    shrinking = exp((before - peak) * factor)
    store(lanes, PEAK, count, peak)
    store(lanes, _FACTOR, count, shrinking)
    store(lanes, TOTAL, count, fma(load(lanes, TOTAL, width), shrinking, total))


@body
def _mix(
    weights: Pointer,
    values: Pointer,
    path: Pointer,
    length: int,
    heads: int,
    size: int,
    count: int,
    factors: Pointer,
    mixed: Pointer,
) -> None:
    """Scales each query's sum of values by its factor, and adds this block's.

    `mixed` has a strip for each lane, first for the values' first WIDTH columns, and so on.
    """
    staged, sums = scratch(np.float32, _KEY_STRIPS), scratch(np.float32, BLOCK)
    starts, step = scratch(np.int64, ROWS), per_word(values)
    depth = -(-length // step)
    for index in range(0, size, WIDTH):
        left = size - index
        for word in range(depth):
            one = load(values, path[word * step] * heads * size + index, left)
            other = load(
                values, path[min(word * step + 1, length - 1)] * heads * size + index, left
            )
            store(staged, word * WIDTH, WIDTH, as_words(values, one, other))
        for top in range(0, count, ROWS):
            for row in range(ROWS):
                starts[row] = (top + row) * step
            own = viewed(weights, values)
            if count - top <= _HALF_ROWS:
                multiply(own, starts, WIDTH, staged, depth, sums, sums, 0, False, _HALF_ROWS, WIDTH)
            else:
                multiply(own, starts, WIDTH, staged, depth, sums, sums, 0, False, ROWS, WIDTH)
            for row in range(min(ROWS, count - top)):
                old, new = at(mixed, (index + top + row) * WIDTH), load(sums, row * WIDTH, WIDTH)
                store(old, 0, WIDTH, fma(load(old, 0, WIDTH), splat(factors[top + row]), new))
