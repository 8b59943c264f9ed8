"""How a text is written down: as a JSON string, between tags, or as it is."""

import json
from collections import defaultdict
from dataclasses import dataclass

from gateway.constraints.grammar.characters import (
    LAST_CODE,
    Ranges,
    holds,
    intersection,
    ranges_of,
    size,
    union,
    without,
)
from gateway.constraints.grammar.rules import Class, Rule, Rules, Sequence

_MUST_ESCAPE = ((0, 0x1F), *ranges_of('"\\'))
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
_ASCII, _ASTRAL = ((0, 0x7F),), ((0x10000, LAST_CODE),)


@dataclass(frozen=True)
class Spelling:
    """A text's opener and closer. A text that isn't escaped can't contain its closer."""

    opener: str = ""
    closer: str = ""
    is_escaped: bool = False

    @property
    def banned(self) -> str:
        # Without its last character, which the real closer's first could stand in for.
        return "" if self.is_escaped else self.closer[:-1]

    def write(self, text: str) -> str | None:
        if self.banned and self.banned in text:
            return None
        inside = json.dumps(text, ensure_ascii=False)[1:-1] if self.is_escaped else text
        return self.opener + inside + self.closer

    def read(self, written: str) -> str:
        inside = written[len(self.opener) : len(written) - len(self.closer)]
        return str(json.loads(f'"{inside}"')) if self.is_escaped else inside

    def plain(self, ranges: Ranges) -> Ranges:
        """Those of the characters that stand for themselves."""
        return without(ranges, _MUST_ESCAPE) if self.is_escaped else ranges

    def escapes(self, rules: Rules, ranges: Ranges) -> Rule | None:
        """What may follow a backslash to spell one of the characters."""
        # A character that is the only choice needs no second spelling, and is then forced.
        if not self.is_escaped or (size(ranges) == 1 and self.plain(ranges)):
            return None
        short = ranges_of(code for each, code in _SHORT_ESCAPES.items() if holds(ranges, ord(each)))
        options: list[Sequence] = [(Class(short),)] if short else []
        if without(ranges, self.plain(_ASCII)):
            options += _unicode_escapes(rules, ranges)
        return rules.add(*options) if options else None


JSON_STRING = Spelling('"', '"', is_escaped=True)


def _unicode_escapes(rules: Rules, ranges: Ranges) -> list[Sequence]:
    """A surrogate comes only in a pair, so each of these is one character."""
    basic = without(ranges, _ASTRAL)
    options: list[Sequence] = [("u", _hex(rules, basic, 4))] if basic else []
    astral = tuple((low - 0x10000, high - 0x10000) for low, high in intersection(ranges, _ASTRAL))
    for lows, highs in _by_leading_digit(astral, 0x400).items():
        first = union((0xD800 + high,) * 2 for high in highs)
        second = tuple((0xDC00 + low, 0xDC00 + high) for low, high in lows)
        options.append(("u", _hex(rules, first, 4), "\\u", _hex(rules, second, 4)))
    return options


def _hex(rules: Rules, numbers: Ranges, width: int) -> Rule:
    """The numbers in hexadecimal, with exactly `width` digits."""
    options = []
    for rests, digits in _by_leading_digit(numbers, 16 ** (width - 1)).items():
        first = Class(ranges_of("".join(f"{digit:x}{digit:X}" for digit in digits)))
        options.append((first, _hex(rules, rests, width - 1)) if width > 1 else (first,))
    return rules.add(*options)


def _by_leading_digit(numbers: Ranges, unit: int) -> dict[Ranges, list[int]]:
    """The quotients of the numbers by `unit`, grouped by the remainders that go with them."""
    rests: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for low, high in numbers:
        for digit in range(low // unit, high // unit + 1):
            rests[digit].append((max(low - digit * unit, 0), min(high - digit * unit, unit - 1)))
    digits: defaultdict[Ranges, list[int]] = defaultdict(list)
    for digit, own in rests.items():
        digits[tuple(own)].append(digit)
    return digits
