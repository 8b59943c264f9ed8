"""Regular expressions as trees. Python parses them; the classes have JSON Schema's meaning."""

import re
import warnings
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from gateway.constraints.grammar.characters import (
    EVERYTHING,
    Ranges,
    complement,
    intersection,
    ranges_of,
    union,
    without,
)
from gateway.constraints.grammar.rules import UnenforceableError
from gateway.constraints.text.syntax import for_python, uses_properties
from gateway.constraints.text.unicode import in_any_case, matching


@dataclass(frozen=True, eq=False)
class Characters:
    ranges: Ranges


@dataclass(frozen=True, eq=False)
class Concatenation:
    items: tuple["Regex", ...]


@dataclass(frozen=True, eq=False)
class Alternation:
    options: tuple["Regex", ...]


@dataclass(frozen=True, eq=False)
class Repetition:
    item: "Regex"
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Look:
    """A lookahead or a lookbehind. Anchors and word boundaries are made of these."""

    item: "Regex"
    is_behind: bool
    is_negated: bool


Regex = Characters | Concatenation | Alternation | Repetition | Look


@dataclass(frozen=True)
class Pattern:
    regex: Regex
    is_wider: bool = False
    """Whether the tree matches more than the source does, as it must for a back-reference."""
    uses_unicode_tables: bool = False
    """Whether its meaning depends on tables that differ between versions of Unicode."""


ANY_CHARACTER = Characters(EVERYTHING)
ANYTHING = Repetition(ANY_CHARACTER, 0, None)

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


def exactly(text: str) -> Regex:
    return Concatenation(tuple(Characters(ranges_of(character)) for character in text))


@lru_cache(maxsize=1024)
def parse(source: str, *, whole: bool) -> Pattern:
    """The texts that match as a `whole`, or else those that hold a match.

    Trees are compared by identity, so the cache is what makes equal sources equal.
    """
    try:
        # The warnings are about syntax that a later Python may read in another way.
        with warnings.catch_warnings(action="ignore"):
            tree = _parser.parse(for_python(source))
    except (re.error, OverflowError) as error:
        raise UnenforceableError(f"it can't be read: {getattr(error, 'msg', error)}") from error
    reader, edge = _Reader(), _Edge.END_OF_TEXT if whole else _Edge.ANY_TEXT
    regex = reader.sequence(tree, tree.state.flags, edge, edge)
    return Pattern(regex, reader.is_wider, reader.uses_tables or uses_properties(source))


class _Reader:
    def __init__(self) -> None:
        self.is_wider = self.uses_tables = False
        self._groups: dict[int, Any] = {}

    def sequence(
        self, tree: Any, flags: int, left: _Edge = _Edge.INNER, right: _Edge = _Edge.INNER
    ) -> Regex:
        items = [(kind.name, value) for kind, value in tree]
        anchors = [v.name if kind == "AT" and not flags & re.M else "" for kind, v in items]
        if items and left is not _Edge.INNER and anchors[0].startswith("AT_BEGINNING"):
            return self.sequence(tree[1:], flags, _Edge.END_OF_TEXT, right)
        if items and right is not _Edge.INNER and anchors[-1].startswith("AT_END"):
            return self.sequence(tree[:-1], flags, left, _Edge.END_OF_TEXT)
        if not items:
            return _padded(Concatenation(()), left, right)
        inner = [_Edge.INNER] * (len(items) - 1)
        sides = zip(items, [left, *inner], [*inner, right], strict=True)
        parts = [self._item(*item, flags, before, after) for item, before, after in sides]
        return parts[0] if len(parts) == 1 else Concatenation(tuple(parts))

    def _item(self, kind: str, value: Any, flags: int, left: _Edge, right: _Edge) -> Regex:
        match kind, value:
            case "BRANCH", (_, options):
                return Alternation(tuple(self.sequence(o, flags, left, right) for o in options))
            case "SUBPATTERN", (group, added, removed, inner):
                self._groups[group] = inner
                return self.sequence(inner, (flags | added) & ~removed, left, right)
        return _padded(self._atom(kind, value, flags), left, right)

    def _atom(self, kind: str, value: Any, flags: int) -> Regex:
        self.is_wider |= kind in ("ATOMIC_GROUP", "GROUPREF", "POSSESSIVE_REPEAT")
        match kind, value:
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT", (least, most, inner):
                bound = None if most is _parser.MAXREPEAT else most
                return Repetition(self.sequence(inner, flags), least, bound)
            case "ASSERT" | "ASSERT_NOT", (direction, inner):
                return Look(self.sequence(inner, flags), direction < 0, kind == "ASSERT_NOT")
            case "ATOMIC_GROUP", inner:
                return self.sequence(inner, flags)
            case "GROUPREF", group:
                return self.sequence(self._groups[group], flags)
            case "AT", _:
                return self._anchor(value.name, flags)
            case "FAILURE", _:
                return Characters(())
            case "ANY", _:
                return Characters(EVERYTHING if flags & re.S else _DOT)
            case "IN" | "LITERAL" | "NOT_LITERAL", _:
                return self._characters(kind, value, flags)
        raise UnenforceableError("it has a conditional group")

    def _anchor(self, name: str, flags: int) -> Regex:
        if "BOUNDARY" not in name:
            is_of_line = flags & re.M and not name.endswith("STRING")
            return Look(_IN_LINE if is_of_line else ANY_CHARACTER, "BEGINNING" in name, True)
        self.uses_tables = True
        word, is_boundary = Characters(matching(r"\w")), "NON" not in name
        sides = (
            (Look(word, True, outside), Look(word, False, outside != is_boundary))
            for outside in (False, True)
        )
        return Alternation(tuple(map(Concatenation, sides)))

    def _characters(self, kind: str, value: Any, flags: int) -> Characters:
        members = [(k.name, v) for k, v in value] if kind == "IN" else [("LITERAL", value)]
        is_negated = kind == "NOT_LITERAL" or members[0][0] == "NEGATE"
        ranges = union(span for member in members for span in _ranges(*member))
        if flags & re.I:
            self.uses_tables = True
            ranges = in_any_case(ranges)
        return Characters(intersection(EVERYTHING, complement(ranges) if is_negated else ranges))


def _padded(regex: Regex, left: _Edge, right: _Edge) -> Regex:
    before, after = ((ANYTHING,) if edge is _Edge.ANY_TEXT else () for edge in (left, right))
    return Concatenation((*before, regex, *after)) if before or after else regex


def _ranges(kind: str, value: Any) -> Ranges:
    match kind:
        case "LITERAL":
            return ((value, value),)
        case "RANGE":
            return (value,)
        case "CATEGORY":
            ranges = _CLASSES[value.name.rpartition("_")[2]]
            return complement(ranges) if "NOT" in value.name else ranges
    return ()


def parts(regex: Regex) -> list[Regex]:
    """Every node of the tree, each after the nodes inside it."""
    match regex:
        case Concatenation(inner) | Alternation(inner):
            return [*(part for each in inner for part in parts(each)), regex]
        case Repetition(item) | Look(item):
            return [*parts(item), regex]
    return [regex]


def widths(regex: Regex) -> tuple[int, float]:
    """Bounds on the length of a match."""
    match regex:
        case Characters():
            return 1, 1
        case Look():
            return 0, 0
        case Repetition(item, least, most):
            shortest, longest = widths(item)
            if most == 0 or longest == 0:
                return 0, 0
            return shortest * least, longest * (float("inf") if most is None else most)
        case Concatenation(items):
            each = [widths(item) for item in items]
            return sum(low for low, _ in each), sum(high for _, high in each)
        case Alternation(options):
            each = [widths(option) for option in options]
            return min(low for low, _ in each), max(high for _, high in each)
