"""Regular expressions as trees. Python parses them; the classes have JSON Schema's meaning."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from gateway.constraints.ebnf import Ranges, UnenforceableError


@dataclass(frozen=True)
class Characters:
    ranges: Ranges


@dataclass(frozen=True)
class Concatenation:
    items: tuple[Regex, ...]


@dataclass(frozen=True)
class Alternation:
    options: tuple[Regex, ...]


@dataclass(frozen=True)
class Repetition:
    item: Regex
    least: int
    most: int | None


Regex = Characters | Concatenation | Alternation | Repetition

_LAST_CODE = 0x10FFFF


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
    highs = [*(low - 1 for low, _ in ranges), _LAST_CODE]
    return tuple((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)


def without(ranges: Ranges, removed: Ranges) -> Ranges:
    return complement(union([*complement(ranges), *removed]))


def ranges_of(characters: str) -> Ranges:
    return union((ord(character),) * 2 for character in characters)


# Surrogates are code points, but no text holds one.
EVERYTHING = complement(((0xD800, 0xDFFF),))
ANYTHING = Repetition(Characters(EVERYTHING), 0, None)

_SPACES = ranges_of("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")
_CLASSES = {
    "DIGIT": ((0x30, 0x39),),
    "WORD": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "SPACE": union([*_SPACES, (0x2000, 0x200A)]),
}
_DOT = without(EVERYTHING, ranges_of("\n\r\u2028\u2029"))
_FEATURES = {
    "ASSERT": "lookaround",
    "ASSERT_NOT": "lookaround",
    "AT": "a word boundary, or an anchor that isn't at an end",
    "GROUPREF": "a back-reference",
    "SUBPATTERN": "a flag",
}


class _Edge(Enum):
    """What lies on one side of a part of a pattern."""

    INNER = auto()
    END_OF_TEXT = auto()
    ANY_TEXT = auto()


def exactly(text: str) -> Regex:
    return Concatenation(tuple(Characters(ranges_of(character)) for character in text))


def parse(pattern: str, *, whole: bool) -> Regex:
    """The texts that match as a `whole`, or else those that hold a match."""
    try:
        with warnings.catch_warnings(action="error"):
            tree = _parser.parse(pattern)
    except (re.error, FutureWarning, OverflowError) as error:
        raise UnenforceableError(f"it can't be read: {error}") from error
    if tree.state.flags & ~(re.UNICODE | re.ASCII | re.VERBOSE):
        raise UnenforceableError("it has a flag")
    edge = _Edge.END_OF_TEXT if whole else _Edge.ANY_TEXT
    return _sequence(tree, edge, edge)


def _sequence(tree: Any, left: _Edge, right: _Edge) -> Regex:
    items = [(kind.name, value) for kind, value in tree]
    anchors = [value.name if kind == "AT" else "" for kind, value in items]
    if items and left is not _Edge.INNER and anchors[0].startswith("AT_BEGINNING"):
        return _sequence(tree[1:], _Edge.END_OF_TEXT, right)
    if items and right is not _Edge.INNER and anchors[-1].startswith("AT_END"):
        return _sequence(tree[:-1], left, _Edge.END_OF_TEXT)
    if not items:
        return _padded(Concatenation(()), left, right)
    last = len(items) - 1
    parts = [
        _item(*item, left if at == 0 else _Edge.INNER, right if at == last else _Edge.INNER)
        for at, item in enumerate(items)
    ]
    return parts[0] if len(parts) == 1 else Concatenation(tuple(parts))


def _item(kind: str, value: Any, left: _Edge, right: _Edge) -> Regex:
    match kind, value:
        case "BRANCH", (_, options):
            return Alternation(tuple(_sequence(option, left, right) for option in options))
        case "SUBPATTERN", (_, 0, 0, inner):
            return _sequence(inner, left, right)
        case "MAX_REPEAT" | "MIN_REPEAT", (least, most, inner):
            item = _sequence(inner, _Edge.INNER, _Edge.INNER)
            bound = None if most is _parser.MAXREPEAT else most
            return _padded(Repetition(item, least, bound), left, right)
        case "ANY" | "IN" | "LITERAL" | "NOT_LITERAL", _:
            ranges = without(_ranges(kind, value), complement(EVERYTHING))
            if not ranges:
                raise UnenforceableError("it has a class that no character is in")
            return _padded(Characters(ranges), left, right)
    raise UnenforceableError(f"it has {_FEATURES.get(kind, kind.lower().replace('_', ' '))}")


def _padded(regex: Regex, left: _Edge, right: _Edge) -> Regex:
    before, after = ((ANYTHING,) if edge is _Edge.ANY_TEXT else () for edge in (left, right))
    return Concatenation((*before, regex, *after)) if before or after else regex


def _ranges(kind: str, value: Any) -> Ranges:
    match kind:
        case "LITERAL":
            return ((value, value),)
        case "NOT_LITERAL":
            return complement(((value, value),))
        case "RANGE":
            return (value,)
        case "CATEGORY":
            ranges = _CLASSES[value.name.rpartition("_")[2]]
            return complement(ranges) if "NOT" in value.name else ranges
        case "IN":
            is_negated = value[0][0].name == "NEGATE"
            members = (_ranges(member.name, argument) for member, argument in value[is_negated:])
            ranges = union(span for member in members for span in member)
            return complement(ranges) if is_negated else ranges
    return _DOT


def widths(regex: Regex) -> tuple[int, float]:
    """The lengths of the shortest and the longest match."""
    match regex:
        case Characters():
            return 1, 1
        case Repetition(item, least, most):
            shortest, longest = widths(item)
            if most == 0 or longest == 0:
                return 0, 0
            return shortest * least, longest * (float("inf") if most is None else most)
        case Concatenation(items):
            parts = [widths(item) for item in items]
            return sum(low for low, _ in parts), sum(high for _, high in parts)
        case Alternation(options):
            parts = [widths(option) for option in options]
            return min(low for low, _ in parts), max(high for _, high in parts)
