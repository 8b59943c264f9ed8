"""Attention straight from the cache's slots, for prefill, decoding and encoders alike.

Each lane of a strip is one query, so the softmax needs no step across lanes. Keys come in blocks
that start at fixed positions, so a query's result is the same to the last bit in any batch.
"""

import numba
import numpy as np

from backends.local.cpu.blocks import (
    BLOCK,
    ROWS,
    Pointer,
    Strip,
    body,
    exp,
    kernel,
    larger,
    multiply,
    part,
)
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
_CACHE_LINE = 64


@kernel
def attend(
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
    threads: int,
) -> None:
    for _ in numba.prange(threads):
        _work(queries, keys, values, slots, tiles, result, counter, behind, ahead, scale, softcap)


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
    heads, key_heads, size, value_size = (
        queries.shape[1],
        keys.shape[1],
        keys.shape[2],
        values.shape[2],
    )
    group, like = heads // key_heads, at(keys, 0)
    # By lane: the query's place among all heads of all rows, and its first and last key.
    places = scratch(np.int64, WIDTH)
    firsts, lasts = scratch(np.float32, WIDTH), scratch(np.float32, WIDTH)
    turned, mixed = scratch(np.float32, _HEAD_STRIPS), scratch(np.float32, _HEAD_STRIPS)
    scores, factors = scratch(np.float32, _KEY_STRIPS), scratch(np.float32, WIDTH)
    while True:
        task = claim(at(counter, 0))
        if task >= key_heads * len(tiles):
            return
        head, tile = task // len(tiles), at(tiles, task % len(tiles) * tiles.shape[1])
        count, path = tile[1], at(slots, tile[2])
        for lane in range(WIDTH):
            query = tile[0] + min(lane, count - 1)
            position = query // group + tile[4]
            places[lane] = query // group * heads + head * group + query % group
            firsts[lane], lasts[lane] = (
                max(0, position - behind),
                min(tile[3] - 1, position + ahead),
            )
        _turn(at(queries, 0), places, count, size, turned)
        for index in range(0, count * value_size, WIDTH):
            store(mixed, index, WIDTH, splat(0))

        own_keys, own_values = at(keys, head * size), at(values, head * value_size)
        peak, total, end = splat(-1e30), splat(0), int(lasts[count - 1]) + 1
        for start in range(int(firsts[0]) // _KEYS * _KEYS, end, _KEYS):
            block, length = at(path, start), min(_KEYS, end - start)
            for top in range(0, length, ROWS):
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
                )
            new_peak = _mask(scores, start, length, firsts, lasts, scale, softcap, peak)
            factor = exp(peak - new_peak)
            peak, total = new_peak, total * factor + _weigh(scores, length, new_peak, like)
            store(factors, 0, WIDTH, factor)
            _mix(scores, own_values, block, length, key_heads, value_size, count, factors, mixed)

        store(factors, 0, WIDTH, splat(1) / total)
        for lane in range(count):
            for index in range(0, value_size, WIDTH):
                mean = load(mixed, lane * value_size + index, WIDTH) * splat(factors[lane])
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


@part
def _score(
    keys: Pointer, path: Pointer, left: int, heads: int, size: int, turned: Pointer, scores: Pointer
) -> None:
    starts = scratch(np.int64, ROWS)
    for row in range(ROWS):
        starts[row] = path[min(row, left - 1)] * heads * size
    multiply(keys, starts, 1, turned, size // per_word(keys), scores, scores, 0)


@part
def _mask(
    scores: Pointer,
    start: int,
    length: int,
    firsts: Pointer,
    lasts: Pointer,
    scale: float,
    softcap: float,
    peak: Strip,
) -> Strip:
    """Scales the scores and hides those out of reach, to an even count. Returns the new peak."""
    first, last, hidden = load(firsts, 0, WIDTH), load(lasts, 0, WIDTH), splat(-np.inf)
    for key in range(length + length % 2):
        score = load(scores, key * WIDTH, WIDTH) * splat(scale)
        if softcap:
            score = splat(softcap) - splat(2 * softcap) / (
                exp(score * splat(2 / softcap)) + splat(1)
            )
        position = splat(start + key)
        score = if_less(last, position, hidden, if_less(position, first, hidden, score))
        store(scores, key * WIDTH, WIDTH, score)
        peak = larger(peak, score)
    return peak


@part
def _weigh(scores: Pointer, length: int, peak: Strip, like: Pointer) -> Strip:
    """Turns the scores into weights, as words, in place. Returns their sum."""
    total, step = splat(0), per_word(like)
    for word in range(-(-length // step)):
        one = rounded(like, exp(load(scores, word * step * WIDTH, WIDTH) - peak))
        other = splat(0)
        if step == 2:
            other = rounded(like, exp(load(scores, (word * step + 1) * WIDTH, WIDTH) - peak))
        store(scores, word * WIDTH, WIDTH, as_words(like, one, other))
        total = total + (one + other)
    return total


@part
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
    """Scales each query's sum of values by its factor, and adds this block's."""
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
            multiply(viewed(weights, values), starts, WIDTH, staged, depth, sums, sums, 0)
            for row in range(min(ROWS, count - top)):
                own, factor = at(mixed, (top + row) * size + index), splat(factors[top + row])
                store(own, 0, left, fma(load(own, 0, left), factor, load(sums, row * WIDTH, WIDTH)))
