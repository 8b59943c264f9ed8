"""Sets of characters, as sorted ranges of code points."""

from bisect import bisect_left
from collections.abc import Iterable

from gateway.constraints.ebnf import Ranges

LAST_CODE = 0x10FFFF


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged)


def complement(ranges: Ranges) -> Ranges:
    lows = [0, *(high + 1 for _, high in ranges)]
    highs = [*(low - 1 for low, _ in ranges), LAST_CODE]
    return tuple((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)


def without(ranges: Ranges, removed: Ranges) -> Ranges:
    return complement(union([*complement(ranges), *removed]))


def intersection(first: Ranges, second: Ranges) -> Ranges:
    return without(first, complement(second))


def ranges_of(characters: Iterable[str]) -> Ranges:
    return union((ord(character),) * 2 for character in characters)


def characters_of(ranges: Ranges) -> str:
    return "".join("".join(map(chr, range(low, high + 1))) for low, high in ranges)


def holds(ranges: Ranges, code: int) -> bool:
    place = bisect_left(ranges, (code + 1,))
    return place > 0 and code <= ranges[place - 1][1]


def size(ranges: Ranges) -> int:
    return sum(high - low + 1 for low, high in ranges)


# Surrogates are code points, but no text holds one.
EVERYTHING = complement(((0xD800, 0xDFFF),))
