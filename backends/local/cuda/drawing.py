"""Draws all of a step's tokens in one kernel launch, exactly and with no sort of the vocabulary.

The rules are those of `cpu/drawing.py`, against which `check` compares it. The random numbers
differ, so a seed gives another reply than on a CPU.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from backends.base import Sampling
from backends.healing import MOST_HEALED, Prefixes
from backends.local.cpu import drawing as host
from backends.local.cuda.records import RECORD_WORDS, pack
from backends.local.parity import MismatchError
from backends.local.sampling import Draw
from backends.local.transfers import on_device

_WORDS = tl.constexpr(RECORD_WORDS)
_LANES = 8192
_MOST_HEALED = tl.constexpr(MOST_HEALED)
_LEAST = tl.constexpr(-math.inf)


def draw_tokens(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """A `Drawing`."""
    size = logits.shape[1]
    words = on_device(pack(draws, size), logits.device)
    prefixes = next((draw.prefixes for draw in draws if draw.prefixes), None)
    table = _table(prefixes, logits.device) if prefixes else words
    lanes = min(_LANES, triton.next_power_of_2(size))
    depth = triton.cdiv(size, lanes)
    scratch = logits.new_empty(len(draws), depth * lanes, dtype=torch.float32)
    tokens = logits.new_empty(len(draws), dtype=torch.int64)
    choose[(len(draws),)](
        *(logits.contiguous(), words, table, scratch, tokens),
        *(size, lanes, depth, triton.next_power_of_2(depth)),
        num_warps=min(16, max(1, lanes // 256)),
    )
    return tokens


@lru_cache(maxsize=16)
def _table(prefixes: Prefixes, device: torch.device) -> Tensor:
    """The tokens that have a prefix, and then the links."""
    return on_device(np.concatenate([prefixes.tokens, prefixes.links.ravel()]), device)


def check(like: Tensor) -> None:
    """Compiles the kernel for such logits, and raises unless it draws what the host may draw."""
    size, numbers = like.shape[1], np.random.default_rng(0)
    logits = torch.from_numpy(numbers.normal(0, 3, (2, size))).to(like.dtype)
    mask = numbers.integers(-(2**31), 2**31, (1, -(-size // 32)), np.int32) | 1
    edits = np.array([[0, 20, 2, 1], [logits[1].argmax(), -np.inf, 1, 0]], np.float32)[:size]
    best = Draw(0, Sampling(temperature=0))
    draws = [best, replace(best, row=1, mask=mask), replace(best, row=1, edits=edits[-1:])]
    draws += [replace(best, edits=edits[:1]), Draw(1, Sampling(top_p=1e-6), mask=mask)]
    halves = np.arange(size, dtype=np.int32) // 2 - 1
    prefixes = Prefixes(np.stack([np.where(halves < 0, -1, halves + size), halves]))
    draws += [replace(best, row=row, mask=mask, prefixes=prefixes) for row in (0, 1)]
    few = [Draw(1, Sampling(seed, temperature=9, top_k=3)) for seed in range(4)]
    tokens = draw_tokens(logits.to(like.device), draws + few).cpu()
    third = logits[1].topk(min(3, size)).values[-1]
    is_right = tokens[: len(draws)].equal(host.draw_tokens(logits, draws))
    if not is_right or (logits[1, tokens[len(draws) :]] < third).any():
        raise MismatchError("its tokens differ from those drawn on the CPU")


@triton.jit
def choose(
    logits: tl.tensor,
    words: tl.tensor,
    prefixes: tl.tensor,
    scratch: tl.tensor,
    tokens: tl.tensor,
    size: tl.constexpr,
    lanes: tl.constexpr,
    depth: tl.constexpr,
    padded_depth: tl.constexpr,
) -> None:
    """One draw. Its row is read as `depth` blocks, so that token t falls in lane `t % lanes`."""
    record = words + tl.program_id(0) * _WORDS
    row = scratch + tl.program_id(0).to(tl.int64) * depth * lanes
    source = logits + tl.load(record).to(tl.int64) * size
    _mask(source, words, tl.load(record + 5), row, size, lanes, depth)
    if tl.load(record + 11) > 0:
        _heal(source, words + tl.load(record + 5), prefixes, tl.load(record + 11), row, size, lanes)
    _edit(words + tl.load(record + 6), tl.load(record + 7), row, lanes)

    lane = tl.arange(0, lanes)
    peaks, places = tl.full([lanes], _LEAST, tl.float32), lane
    for start in tl.range(0, depth * lanes, lanes, loop_unroll_factor=2):
        values = tl.load(row + start + lane)
        places = tl.where(values > peaks, start + lane, places)
        peaks = tl.maximum(peaks, values)
    peak, temperature = tl.max(peaks), _real(record + 8)
    token = tl.min(tl.where(peaks == peak, places, size))
    if (temperature > 0) & (peak > _LEAST):
        floor, top_k = peak - 88 * temperature, tl.load(record + 4)  # Below it, weights are 0.
        if top_k > 0:
            floor = _kth_largest(row, top_k, peaks, floor, peak, lanes, depth)
        token = _sample(row, record, token, floor, peak, temperature, lanes, depth, padded_depth)
    tl.store(tokens + tl.program_id(0), token)


@triton.jit
def _real(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _finite(values: tl.tensor) -> tl.tensor:
    """NaN and infinity would keep the searches from ending. The engine reports them."""
    return tl.where(values < -_LEAST, values, _LEAST)


@triton.jit
def _allows(mask: tl.tensor, token: tl.tensor) -> tl.tensor:
    return (tl.load(mask + token // 32) >> (token % 32)) & 1 == 1


@triton.jit
def _mask(
    source: tl.tensor,
    words: tl.tensor,
    mask_at: tl.tensor,
    row: tl.tensor,
    size: tl.constexpr,
    lanes: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    """Copies the logits into `row`, under the draw's mask if it has one."""
    for start in tl.range(0, depth * lanes, lanes, loop_unroll_factor=2):
        token = start + tl.arange(0, lanes)
        values = tl.load(source + token, token < size, other=_LEAST).to(tl.float32)
        if mask_at > 0:
            values = tl.where(_allows(words + mask_at, tl.minimum(token, size - 1)), values, _LEAST)
        tl.store(row + token, _finite(values))
    tl.debug_barrier()


@triton.jit
def _heal(
    source: tl.tensor,
    mask: tl.tensor,
    prefixes: tl.tensor,
    count: tl.tensor,
    row: tl.tensor,
    size: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    """`Prefixes.heal`. Each round takes the best banned token that ranks below the last one."""
    last_value, last_token = tl.full([], -_LEAST, tl.float32), count * 0
    for _ in range(_MOST_HEALED):
        peaks, places = tl.full([lanes], _LEAST, tl.float32), tl.zeros([lanes], tl.int32)
        for start in range(0, count, lanes):
            tokens = tl.load(prefixes + tl.minimum(start + tl.arange(0, lanes), count - 1))
            values = tl.load(source + tokens).to(tl.float32)
            is_next = (values < last_value) | ((values == last_value) & (tokens > last_token))
            is_better = is_next & ~_allows(mask, tokens) & (values > peaks)
            peaks, places = tl.where(is_better, values, peaks), tl.where(is_better, tokens, places)
        last_value = tl.max(peaks)
        last_token = tl.min(tl.where(peaks == last_value, places, size))
        links = prefixes + count
        link = tl.where(last_value > _LEAST, tl.load(links + last_token), -1)
        while (link >= 0) & ~_allows(mask, tl.maximum(link, 0) % size):
            link = tl.load(links + link)
        if link >= 0:
            prefix = link % size
            own = tl.load(row + prefix)
            top, gap = tl.maximum(own, last_value), tl.abs(own - last_value)
            tl.debug_barrier()  # Every thread reads it, and one writes it.
            tl.store(row + prefix, _finite(top + tl.log(1 + tl.exp(-gap))))
            tl.debug_barrier()


@triton.jit
def _edit(edits: tl.tensor, count: tl.tensor, row: tl.tensor, lanes: tl.constexpr) -> None:
    for start in range(0, count, lanes):
        number = start + tl.arange(0, lanes)
        edit = edits + 4 * tl.minimum(number, count - 1)
        targets = row + _real(edit).to(tl.int32)
        values, penalty = tl.load(targets) + _real(edit + 1), _real(edit + 2)
        values = tl.where(values > 0, tl.div_rn(values, penalty), values * penalty)
        tl.debug_barrier()  # In a small vocabulary, several threads hold each number.
        tl.store(targets, _finite(values - _real(edit + 3)), number < count)
    tl.debug_barrier()


@triton.jit
def _kth_largest(
    row: tl.tensor,
    k: tl.tensor,
    peaks: tl.tensor,
    low: tl.tensor,
    peak: tl.tensor,
    lanes: tl.constexpr,
    depth: tl.constexpr,
) -> tl.tensor:
    """The row's k-th largest value, or `low` if that is more.

    It is at least the k-th largest of the lanes' peaks, which takes no pass over the row to find,
    and for a small k it is at most a few values above that.
    """
    high = peak
    while low < high:
        pivot = _between(low, high)
        is_above = peaks > pivot
        next_above = tl.min(tl.where(is_above, peaks, high))
        next_below = tl.max(tl.where(is_above, low, tl.maximum(peaks, low)))
        low, high = _narrow(low, high, tl.sum(is_above.to(tl.int32)), k, next_below, next_above)

    high, passes = peak, 0
    while low < high:
        pivot = tl.where(passes < 3, low, _between(low, high))
        counts = tl.zeros([lanes], tl.int32)
        above, below = tl.zeros_like(peaks) + high, tl.zeros_like(peaks) + low
        for start in tl.range(0, depth * lanes, lanes, loop_unroll_factor=2):
            values = tl.load(row + start + tl.arange(0, lanes))
            counts += (values > pivot).to(tl.int32)
            above = tl.where(values > pivot, tl.minimum(above, values), above)
            below = tl.where(values > pivot, below, tl.maximum(below, values))
        low, high = _narrow(low, high, tl.sum(counts), k, tl.max(below), tl.min(above))
        passes += 1
    return low


@triton.jit
def _between(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    middle = low / 2 + high / 2
    return tl.where((low <= middle) & (middle < high), middle, low)


@triton.jit
def _narrow(
    low: tl.tensor,
    high: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    below: tl.tensor,
    above: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The bounds, once `count` values lie above a pivot, whose neighbours are the last two."""
    new_high = tl.where(count < k, below, tl.where(count == k, above, high))
    return tl.where(count < k, low, above), new_high


@triton.jit
def _sample(
    row: tl.tensor,
    record: tl.tensor,
    token: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    lanes: tl.constexpr,
    depth: tl.constexpr,
    padded_depth: tl.constexpr,
) -> tl.tensor:
    """Draws a lane by its weight and then a token in it, until one lies in the nucleus.

    The candidates are those that rank above the last token drawn, at first all from `floor` up.
    """
    seed = tl.load(record + 3).to(tl.int64) << 32 | tl.load(record + 2).to(tl.int64) & 0xFFFFFFFF
    position, top_p, min_p = tl.load(record + 1), _real(record + 9), _real(record + 10)
    lane, block, rate = tl.arange(0, lanes), tl.arange(0, padded_depth), 1 / temperature
    bar, last_tie, nucleus = floor, position * 0 + depth * lanes, top_p * 0
    rounds, is_done = position * 0, position < 0
    while not is_done:
        sums, totals = tl.zeros([lanes], tl.float32), tl.zeros([lanes], tl.float32)
        for start in tl.range(0, depth * lanes, lanes, loop_unroll_factor=2):
            values = tl.load(row + start + lane)
            weights = _weights(values, start + lane, bar, last_tie, peak, rate)
            totals += weights
            sums += tl.where(weights >= min_p, weights, 0)
        total = tl.sum(totals)
        nucleus = tl.where(rounds == 0, top_p * total, nucleus)
        is_done = (rounds > 0) & (total <= nucleus)
        if not is_done:
            one, other, _, _ = tl.philox(seed, position, rounds, rounds * 0, rounds * 0)
            own = block * lanes + _land(sums, lane, tl.uint_to_uniform_float(one))
            column = tl.load(row + own, block < depth, other=_LEAST)
            shares = _weights(column, own, bar, last_tie, peak, rate)
            shares = tl.where(shares >= min_p, shares, 0)
            token = _land(shares, own, tl.uint_to_uniform_float(other))
            bar, last_tie, is_done = tl.load(row + token), token, top_p == 1
            rounds += 1
    return token


@triton.jit
def _weights(
    values: tl.tensor,
    tokens: tl.tensor,
    bar: tl.tensor,
    last_tie: tl.tensor,
    peak: tl.tensor,
    rate: tl.tensor,
) -> tl.tensor:
    """Relative to the best token's, and 0 unless the token ranks above (`bar`, `last_tie`)."""
    is_candidate = (values > bar) | ((values == bar) & (tokens < last_tie))
    return tl.where(is_candidate, tl.exp((values - peak) * rate), 0)


@triton.jit
def _land(weights: tl.tensor, names: tl.tensor, share: tl.tensor) -> tl.tensor:
    """The name at that share of the total. Whatever the rounding, it is one that has weight."""
    has_weight = weights > 0
    last = tl.max(tl.where(has_weight, names, 0))
    is_past = tl.cumsum(weights, 0) > share * tl.sum(weights)
    return tl.min(tl.where(has_weight & is_past, names, last))
