"""Attention straight from the cache's slots, for prefill, decoding and encoders alike.

Keys come in blocks that start at fixed positions, so a query's result is the same to the last bit
in any batch. Small tiles whose paths start alike, such as the options of one question, are bundled
into one strip, and read the blocks that they share together.
"""

from typing import Any

import numpy as np

from backends.local.cpu.blocks import Pointer
from backends.local.cpu.compiling import body, kernel, part
from backends.local.cpu.simd import WIDTH, at, load, per_word, scratch, splat, store, viewed
from backends.local.cpu.softmax import FIRST, KEYS, LANE_FIELDS, LAST, PEAK, TOTAL, take_block
from backends.local.cpu.steps import claim, write_step

LARGEST_HEAD = 512
# A tile within a bundle starts at any lane, so a strip read from there ends in a spare one.
_HEAD_STRIPS, _LANE_STRIPS = (LARGEST_HEAD + 1) * WIDTH, LANE_FIELDS + WIDTH
_RUN = 8
_SQUARE, _EDGES = WIDTH * WIDTH, WIDTH + 1
_QUERY, _COUNT, _PATH, _LENGTH, _SHIFT, _MEMBERS, _FIELDS = range(7)


def bundled(tiles: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Each tile, and how many tiles the bundle has that starts with it, which may be none."""
    rows = [[*tile, 0] for tile in tiles.tolist()]
    leader, lanes = rows[0], WIDTH
    for tile in rows:
        lanes += tile[_COUNT]
        if lanes > WIDTH or not _share_most(leader, tile, slots):
            leader, lanes = tile, tile[_COUNT]
        leader[_MEMBERS] += 1
    return np.array(rows, np.int64)


def _share_most(one: list[int], other: list[int], slots: np.ndarray) -> bool:
    """The cache is a trie, so paths that meet in a slot are the same up to there."""
    middle = min(one[_LENGTH], other[_LENGTH]) // 2
    return middle >= KEYS and bool(slots[one[_PATH] + middle] == slots[other[_PATH] + middle])


@kernel
def attend(step: np.ndarray, *arguments: Any) -> None:
    write_step(at(step, 0), _work, arguments)


@body
def _work(
    step: Pointer,
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
    tiles: np.ndarray,
    result: np.ndarray,
    behind: int,
    ahead: int,
    scale: float,
    softcap: float,
) -> None:
    """Takes one bundle on one key head after another."""
    shape = key_heads, size, value_size = keys.shape[1], keys.shape[2], values.shape[2]
    heads, places, edges = queries.shape[1], scratch(np.int64, WIDTH), scratch(np.int64, _EDGES)
    turned, mixed = scratch(np.float32, _HEAD_STRIPS), scratch(np.float32, _HEAD_STRIPS)
    lanes = scratch(np.float32, _LANE_STRIPS)
    while True:
        task = claim(step, key_heads * len(tiles))
        if task >= key_heads * len(tiles):
            return
        # A few tiles on one head, whose keys then stay in the cache, and then those on the next.
        first, rest = task // (key_heads * _RUN) * _RUN, task % (key_heads * _RUN)
        run = min(_RUN, len(tiles) - first)
        head, bundle = rest // run, at(tiles, (first + rest % run) * _FIELDS)
        if not bundle[_MEMBERS]:
            continue
        low, high = _seat(bundle, heads, key_heads, head, behind, ahead, places, edges, lanes)
        count = edges[bundle[_MEMBERS]]
        _turn(at(queries, 0), places, count, size, turned)
        for index in range(0, -(-value_size // WIDTH) * _SQUARE, WIDTH):
            store(mixed, index, WIDTH, splat(0))

        own_keys, own_values = at(keys, head * size), at(values, head * value_size)
        for start in range(low // KEYS * KEYS, high, KEYS):
            member = 0
            while member < bundle[_MEMBERS]:
                lane, path = edges[member], at(slots, bundle[member * _FIELDS + _PATH])
                member, end, is_masked = _readers(bundle, member, at(slots, 0), edges, lanes, start)
                if start < end:
                    take_block(
                        own_keys,
                        own_values,
                        shape,
                        path,
                        start,
                        end,
                        at(turned, lane),
                        at(lanes, lane),
                        at(mixed, lane * WIDTH),
                        edges[member] - lane,
                        is_masked,
                        scale,
                        softcap,
                    )

        for lane in range(count):
            share = splat(np.float32(1) / lanes[TOTAL + lane])
            for index in range(0, value_size, WIDTH):
                mean = load(mixed, (index + lane) * WIDTH, WIDTH) * share
                store(at(result, places[lane] * value_size), index, value_size - index, mean)


@part
def _seat(
    bundle: Pointer,
    heads: int,
    key_heads: int,
    head: int,
    behind: int,
    ahead: int,
    places: Pointer,
    edges: Pointer,
    lanes: Pointer,
) -> tuple[int, int]:
    """Gives each query a lane, and returns the range of positions that any of them sees.

    The tile numbered m has the lanes from `edges[m]` up to `edges[m + 1]`.
    """
    for index in range(0, _LANE_STRIPS, WIDTH):
        store(lanes, index, WIDTH, splat(-1e30 if index == PEAK else 0.0))
    group, low, high, edges[0] = heads // key_heads, bundle[_LENGTH], 0, 0
    for member in range(bundle[_MEMBERS]):
        tile = at(bundle, member * _FIELDS)
        row, own_head = tile[_QUERY] // group, tile[_QUERY] % group
        edges[member + 1] = edges[member] + tile[_COUNT]
        for lane in range(edges[member], edges[member + 1]):
            places[lane], position = row * heads + head * group + own_head, row + tile[_SHIFT]
            first, last = max(0, position - behind), min(tile[_LENGTH] - 1, position + ahead)
            lanes[FIRST + lane], lanes[LAST + lane] = first, last
            low, high = min(low, first), max(high, last + 1)
            row, own_head = (row + 1, 0) if own_head + 1 == group else (row, own_head + 1)
    return low, high


@part
def _turn(queries: Pointer, places: Pointer, count: int, size: int, turned: Pointer) -> None:
    """Strip k gets the word k of every query."""
    depth = size // per_word(queries)
    for k in range(depth + 1):
        store(turned, k * WIDTH, WIDTH, splat(0))
    for lane in range(count):
        words = viewed(at(queries, places[lane] * size), turned)
        for k in range(depth):
            turned[k * WIDTH + lane] = words[k]


@part
def _readers(
    bundle: Pointer, member: int, slots: Pointer, edges: Pointer, lanes: Pointer, start: int
) -> tuple[int, int, bool]:
    """Finds the tiles from `member` on that have the same block at `start`.

    Returns the member after them, where their keys end, and whether any query misses a key of it.
    """
    leader, last_key, end, is_masked = at(bundle, member * _FIELDS), start + KEYS - 1, 0, False
    while True:
        top, bottom = edges[member], edges[member + 1] - 1
        end = max(end, int(lanes[LAST + bottom]) + 1)
        is_masked |= lanes[FIRST + bottom] > start or lanes[LAST + top] < last_key
        member += 1
        tile = at(bundle, member * _FIELDS)
        if (
            member == bundle[_MEMBERS]
            or last_key >= min(leader[_LENGTH], tile[_LENGTH])
            or slots[leader[_PATH] + last_key] != slots[tile[_PATH] + last_key]
        ):
            return member, end, is_masked
