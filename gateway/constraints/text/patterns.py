"""Reads a pattern into a tree. Python parses it, and its classes have JSON Schema's meaning."""

import re
import warnings
from enum import Enum, auto
from functools import lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from gateway.constraints.ebnf import Ranges, UnenforceableError
from gateway.constraints.text.characters import (
    EVERYTHING,
    complement,
    intersection,
    ranges_of,
    union,
    without,
)
from gateway.constraints.text.dialects import for_python
from gateway.constraints.text.regex import (
    ANY_CHARACTER,
    ANYTHING,
    EMPTY,
    NO_MATCH,
    Alternation,
    Characters,
    Concatenation,
    Lookaround,
    Regex,
    Repetition,
    Subset,
    Widening,
    widened,
)
from gateway.constraints.text.unicode import in_any_case

_SPACES = ranges_of("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")
_CLASSES = {
    "DIGIT": ((0x30, 0x39),),
    "WORD": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "SPACE": union([*_SPACES, (0x2000, 0x200A)]),
}
_DOT = without(EVERYTHING, ranges_of("\n\r\u2028\u2029"))
_IN_LINE = Characters(without(EVERYTHING, ranges_of("\n")))


class _Edge(Enum):
    """What lies on one side of a part of a pattern."""

    INNER = auto()
    END_OF_TEXT = auto()
    ANY_TEXT = auto()


# Trees are compared by identity, so it is the cache that makes equal patterns equal.
@lru_cache(maxsize=1024)
def parse(pattern: str, *, whole: bool) -> Regex:
    """The texts that match as a `whole`, or else those that hold a match."""
    try:
        # The warnings are about sets such as `[a&&b]`, which JavaScript reads as Python does now.
        with warnings.catch_warnings(action="ignore"):
            tree = _parser.parse(for_python(pattern))
    except (re.error, OverflowError) as error:
        raise UnenforceableError(f"it can't be read: {getattr(error, 'msg', error)}") from error
    edge = _Edge.END_OF_TEXT if whole else _Edge.ANY_TEXT
    return _Reader().sequence(tree, tree.state.flags, edge, edge)


class _Reader:
    def __init__(self) -> None:
        self._groups: dict[int, tuple[Any, int]] = {}
        """Each group's parse tree and flags."""
        self._skippable: set[int] = set()
        """The groups that a match need not pass through."""

    def sequence(
        self, tree: Any, flags: int, left: _Edge = _Edge.INNER, right: _Edge = _Edge.INNER
    ) -> Regex:
        items = [(kind.name, value) for kind, value in tree]
        anchors = [v.name if kind == "AT" and not flags & re.M else "" for kind, v in items]
        if items and left is not _Edge.INNER and anchors[0] == "AT_BEGINNING":
            return self.sequence(tree[1:], flags, _Edge.END_OF_TEXT, right)
        if items and right is not _Edge.INNER and anchors[-1] == "AT_END":
            return self.sequence(tree[:-1], flags, left, _Edge.END_OF_TEXT)
        if not items:
            return _padded(EMPTY, left, right)
        inner = [_Edge.INNER] * (len(items) - 1)
        sides = zip(items, [left, *inner], [*inner, right], strict=True)
        parts = [self._item(*item, flags, before, after) for item, before, after in sides]
        return parts[0] if len(parts) == 1 else Concatenation(tuple(parts))

    def _item(self, kind: str, value: Any, flags: int, left: _Edge, right: _Edge) -> Regex:
        if kind == "SUBPATTERN":
            group, added, removed, inner = value
            self._groups[group] = inner, (flags := (flags | added) & ~removed)
            return self.sequence(inner, flags, left, right)
        if kind == "BRANCH":
            return Alternation(tuple(self._optional(o, flags, left, right) for o in value[1]))
        return _padded(self._atom(kind, value, flags), left, right)

    def _optional(self, tree: Any, flags: int, *edges: _Edge) -> Regex:
        """Reads a part that a match may skip."""
        earlier = set(self._groups)
        regex = self.sequence(tree, flags, *edges)
        self._skippable |= self._groups.keys() - earlier
        return regex

    def _atom(self, kind: str, value: Any, flags: int) -> Regex:
        match kind, value:
            case "MAX_REPEAT" | "MIN_REPEAT", (least, most, inner):
                item = (self.sequence if least else self._optional)(inner, flags)
                return Repetition(item, least, None if most is _parser.MAXREPEAT else most)
            case "POSSESSIVE_REPEAT", _:
                return Subset(self._atom("MAX_REPEAT", value, flags), "a possessive repetition")
            case "ATOMIC_GROUP", inner:
                return Subset(self.sequence(inner, flags), "an atomic group")
            case "ASSERT" | "ASSERT_NOT", (direction, inner):
                return Lookaround(self._optional(inner, flags), direction < 0, kind == "ASSERT_NOT")
            case "GROUPREF", group:
                inner, own_flags = self._groups[group]
                again = widened(self.sequence(inner, own_flags | flags & re.I), Widening.LOOKAROUND)
                # A reference to a group that was skipped matches the empty text.
                least = int(group not in self._skippable)
                return Subset(Repetition(again, least, 1), "a back-reference")
            case "AT", _:
                neighbour = _IN_LINE if flags & re.M else ANY_CHARACTER
                return Lookaround(neighbour, value.name == "AT_BEGINNING", is_negated=True)
            case "FAILURE", _:
                return NO_MATCH
            case "ANY", _:
                return ANY_CHARACTER if flags & re.S else Characters(_DOT)
            case "IN" | "LITERAL" | "NOT_LITERAL", _:
                return Characters(intersection(EVERYTHING, _ranges(kind, value, flags)))
        raise UnenforceableError("it has a conditional group")


def _padded(regex: Regex, left: _Edge, right: _Edge) -> Regex:
    before, after = ((ANYTHING,) if edge is _Edge.ANY_TEXT else () for edge in (left, right))
    return Concatenation((*before, regex, *after)) if before or after else regex


def _ranges(kind: str, value: Any, flags: int) -> Ranges:
    def cased(ranges: Ranges) -> Ranges:
        return in_any_case(ranges) if flags & re.I else ranges

    if kind != "IN":
        ranges = cased(((value, value),))
        return complement(ranges) if kind == "NOT_LITERAL" else ranges
    listed: list[tuple[int, int]] = []
    classes: list[tuple[int, int]] = []
    for member, argument in value:
        if member.name == "CATEGORY":
            ranges = cased(_CLASSES[argument.name.rpartition("_")[2]])
            classes += complement(ranges) if "NOT" in argument.name else ranges
        elif member.name != "NEGATE":
            listed.append(argument if member.name == "RANGE" else (argument, argument))
    ranges = union([*cased(union(listed)), *classes])
    return complement(ranges) if value[0][0].name == "NEGATE" else ranges
