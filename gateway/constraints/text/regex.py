"""Regular expressions as trees. Nodes are compared by identity, which makes them cheap to hash."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum, auto

from gateway.constraints.ebnf import Ranges
from gateway.constraints.text.characters import EVERYTHING, ranges_of


@dataclass(frozen=True, eq=False)
class Characters:
    ranges: Ranges


@dataclass(frozen=True, eq=False)
class Concatenation:
    items: tuple[Regex, ...]


@dataclass(frozen=True, eq=False)
class Alternation:
    options: tuple[Regex, ...]


@dataclass(frozen=True, eq=False)
class Repetition:
    item: Regex
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Lookaround:
    """A lookahead or a lookbehind. Word boundaries and inner anchors are made of these."""

    item: Regex
    is_behind: bool
    is_negated: bool


@dataclass(frozen=True, eq=False)
class Subset:
    """Some of the item's matches, such as a back-reference has. Only a validator knows which."""

    item: Regex
    feature: str
    """What the user wrote, for a refusal to name."""


Regex = Characters | Concatenation | Alternation | Repetition | Lookaround | Subset

ANY_CHARACTER = Characters(EVERYTHING)
ANYTHING = Repetition(ANY_CHARACTER, 0, None)
EMPTY = Concatenation(())
NO_MATCH = Characters(())

_LONG_COUNT = 9


class Widening(IntEnum):
    """What `widened` gives up. Each level includes the ones before it."""

    SUBSETS = auto()
    LONG_MAXIMUMS = auto()
    LONG_MINIMUMS = auto()
    LOOKAROUND = auto()


def exactly(text: str) -> Regex:
    return Concatenation(tuple(Characters(ranges_of(character)) for character in text))


def nodes(regex: Regex) -> Iterator[Regex]:
    """Every node of the tree, each after the nodes inside it."""
    match regex:
        case Concatenation(inner) | Alternation(inner):
            for each in inner:
                yield from nodes(each)
        case Repetition(item) | Lookaround(item) | Subset(item):
            yield from nodes(item)
    yield regex


def widened(regex: Regex, level: Widening, *, is_negated: bool = False) -> Regex:
    """A simpler expression that has all the same matches, and maybe more.

    Under a negation it has fewer instead. If nothing changes, the same object is returned.
    """
    match regex:
        case Concatenation(inner) | Alternation(inner):
            parts = tuple(widened(each, level, is_negated=is_negated) for each in inner)
            return regex if parts == inner else type(regex)(parts)
        case Subset(item):
            return NO_MATCH if is_negated else widened(item, level)
        case Lookaround() if level >= Widening.LOOKAROUND:
            return NO_MATCH if is_negated else EMPTY
        case Lookaround(item):
            wider = widened(item, level, is_negated=is_negated != regex.is_negated)
            return regex if wider is item else replace(regex, item=wider)
        case Repetition(item, least, most):
            if level >= Widening.LONG_MINIMUMS and least > _LONG_COUNT:
                if is_negated:
                    return NO_MATCH
                least = 1
            if level >= Widening.LONG_MAXIMUMS and most and most > max(least, _LONG_COUNT):
                most = max(least, _LONG_COUNT) if is_negated else None
            wider = widened(item, level, is_negated=is_negated)
            if (wider, least, most) != (item, regex.least, regex.most):
                return Repetition(wider, least, most)
    return regex


def widths(regex: Regex) -> tuple[int, float]:
    """A lower and an upper bound on the length of a match."""
    match regex:
        case Characters():
            return 1, 1
        case Lookaround():
            return 0, 0
        case Subset(item):
            return widths(item)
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
