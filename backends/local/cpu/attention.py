"""Attention straight from the cache's slots, for prefill, decoding and encoders alike.

Each lane of a strip is one query, so the softmax needs no step across lanes. Keys come in blocks
that start at fixed positions, so a query's result is the same to the last bit in any batch.
"""

from typing import Any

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
from backends.local.cpu.compiling import body, kernel, on_threads, part
from backends.local.cpu.simd import (
    WIDTH,
    as_words,
    at,
    claim,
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

LARGEST_HEAD = 512
_KEYS = 64
_HEAD_STRIPS, _KEY_STRIPS = LARGEST_HEAD * WIDTH, _KEYS * WIDTH
_SQUARE = WIDTH * WIDTH
_CACHE_LINE = 64
# A tile with this few queries, as in decoding, needs only one of a strip's two registers.
_HALF, _HALF_ROWS = WIDTH // 2, ROWS // 2
# For each lane: its first and last key, its best score and its sum of weights so far, and what the
# last block has scaled those by.
_FIRST, _LAST, _PEAK, _TOTAL, _FACTOR, _LANE_FIELDS = range(0, 6 * WIDTH, WIDTH)


@kernel
def attend(threads: int, *arguments: Any) -> None:
    on_threads(_work, threads, arguments)


@body
def _work(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
    tiles: np.ndarray,
    result: np.ndarray,
    counter: np.ndarray,
    behind: int,
    ahead: int,
    scale: float,
    softcap: float,
) -> None:
    """Takes one tile on one key head after another. `cut_tiles` says what a tile holds."""
    heads, key_heads, size = queries.shape[1], keys.shape[1], keys.shape[2]
    group, value_size = heads // key_heads, values.shape[2]
    places, lanes = scratch(np.int64, WIDTH), scratch(np.float32, _LANE_FIELDS)
    turned, mixed = scratch(np.float32, _HEAD_STRIPS), scratch(np.float32, _HEAD_STRIPS)
    scores = scratch(np.float32, _KEY_STRIPS)
    while True:
        task = claim(at(counter, 0))
        if task >= key_heads * len(tiles):
            return
        head, tile = task // len(tiles), at(tiles, task % len(tiles) * tiles.shape[1])
        row, member, count = tile[0] // group, tile[0] % group, tile[1]
        path, path_length, shift = at(slots, tile[2]), tile[3], tile[4]
        for lane in range(WIDTH):
            places[lane] = row * heads + head * group + member
            lanes[_FIRST + lane] = max(0, row + shift - behind)
            lanes[_LAST + lane] = min(path_length - 1, row + shift + ahead)
            lanes[_PEAK + lane], lanes[_TOTAL + lane] = -1e30, 0
            if lane + 1 < count:  # Spare lanes repeat the last query.
                row, member = (row + 1, 0) if member + 1 == group else (row, member + 1)
        _turn(at(queries, 0), places, count, size, turned)
        for index in range(0, -(-value_size // WIDTH) * _SQUARE, WIDTH):
            store(mixed, index, WIDTH, splat(0))

        own_keys, own_values = at(keys, head * size), at(values, head * value_size)
        end = int(lanes[_LAST + count - 1]) + 1
        for start in range(int(lanes[_FIRST]) // _KEYS * _KEYS, end, _KEYS):
            block, length = at(path, start), min(_KEYS, end - start)
            for top in range(0, length, ROWS):
                if count <= _HALF:
                    _fetch(own_values, block, top, length, key_heads, value_size)
                    _fetch(own_keys, block, top + 2 * ROWS, end - start, key_heads, size)
                _score(
                    own_keys,
                    at(block, top),
                    length - top,
                    key_heads,
                    size,
                    turned,
                    at(scores, top * WIDTH),
                    count,
                )
            if count <= _HALF:
                _weigh(scores, start, length, lanes, scale, softcap, own_keys, _HALF)
            else:
                _weigh(scores, start, length, lanes, scale, softcap, own_keys, WIDTH)
            _mix(
                scores,
                own_values,
                block,
                length,
                key_heads,
                value_size,
                count,
                at(lanes, _FACTOR),
                mixed,
            )

        for lane in range(count):
            share = splat(np.float32(1) / lanes[_TOTAL + lane])
            for index in range(0, value_size, WIDTH):
                mean = load(mixed, (index + lane) * WIDTH, WIDTH) * share
                store(at(result, places[lane] * value_size), index, value_size - index, mean)


@part
def _turn(queries: Pointer, places: Pointer, count: int, size: int, turned: Pointer) -> None:
    """Strip k gets the word k of every query."""
    depth = size // per_word(queries)
    for k in range(depth):
        store(turned, k * WIDTH, WIDTH, splat(0))
    for lane in range(count):
        words = viewed(at(queries, places[lane] * size), turned)
        for k in range(depth):
            turned[k * WIDTH + lane] = words[k]


@part
def _fetch(cache: Pointer, path: Pointer, first: int, end: int, heads: int, size: int) -> None:
    """Sequences that grow side by side have scattered slots, which the hardware can't foresee."""
    for key in range(first, min(first + ROWS, end)):
        for byte in range(0, size * 4 // per_word(cache), _CACHE_LINE):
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
        multiply(keys, starts, 1, turned, depth, scores, scores, 0, ROWS, _HALF)
    else:
        multiply(keys, starts, 1, turned, depth, scores, scores, 0, ROWS, WIDTH)


@part
def _weigh(
    scores: Pointer,
    start: int,
    length: int,
    lanes: Pointer,
    scale: float,
    softcap: float,
    like: Pointer,
    width: int,
) -> None:
    """One step of the running softmax. The scores become weights, as words, in place."""
    step, factor = per_word(like), splat(softcap if softcap else scale)
    words = -(-length // step)
    if softcap:
        for key in range(length):
            grown = exp(load(scores, key * WIDTH, width) * splat(2 * scale / softcap))
            store(scores, key * WIDTH, width, splat(1) - splat(2) / (grown + splat(1)))
    if start < lanes[_FIRST + WIDTH - 1] or start + words * step > lanes[_LAST] + 1:
        first, last, hidden = load(lanes, _FIRST, width), load(lanes, _LAST, width), splat(-np.inf)
        for key in range(words * step):
            position, score = splat(start + key), load(scores, key * WIDTH, width)
            score = if_less(last, position, hidden, if_less(position, first, hidden, score))
            store(scores, key * WIDTH, width, score)
    peak = before = load(lanes, _PEAK, width)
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
    store(lanes, _PEAK, width, peak)
    store(lanes, _FACTOR, width, shrinking)
    store(lanes, _TOTAL, width, fma(load(lanes, _TOTAL, width), shrinking, total))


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
                multiply(own, starts, WIDTH, staged, depth, sums, sums, 0, _HALF_ROWS, WIDTH)
            else:
                multiply(own, starts, WIDTH, staged, depth, sums, sums, 0, ROWS, WIDTH)
            for row in range(min(ROWS, count - top)):
                old, new = at(mixed, (index + top + row) * WIDTH), load(sums, row * WIDTH, WIDTH)
                store(old, 0, WIDTH, fma(load(old, 0, WIDTH), splat(factors[top + row]), new))
