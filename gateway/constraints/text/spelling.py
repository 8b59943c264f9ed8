"""How a text is written down: as a JSON string, between tags, or as it is."""

import json
from collections import defaultdict
from dataclasses import dataclass

from gateway.constraints.ebnf import Ranges, Rules, character_class, literal
from gateway.constraints.text.characters import (
    EVERYTHING,
    LAST_CODE,
    holds,
    intersection,
    ranges_of,
    size,
    union,
    without,
)

_CONTROLS = ((0, 0x1F),)
_MUST_ESCAPE = (*_CONTROLS, *ranges_of('"\\'))
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
_BEYOND_ASCII = ((0x80, 0xFFFF),)
_ASTRAL = ((0x10000, LAST_CODE),)
_HEX = "[0-9a-fA-F]"
_SURROGATE_PAIR = rf'"u" [dD] [89abAB] {_HEX} {_HEX} "\\u" [dD] [c-fC-F] {_HEX} {_HEX}'
# A class such as `\p{L}` would need hundreds of rules for its characters in hexadecimal.
_MAX_ESCAPED_RANGES = 16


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

    def of(self, text: str) -> str | None:
        if self.is_escaped:
            return json.dumps(text, ensure_ascii=False)
        return None if self.closer and self.banned in text else self.opener + text + self.closer

    def plain(self, ranges: Ranges) -> Ranges:
        """Those of the characters that stand for themselves."""
        return without(ranges, _MUST_ESCAPE) if self.is_escaped else ranges

    def characters(self, rules: Rules, ranges: Ranges) -> list[str]:
        """The ways to write one of the characters, as EBNF."""
        plain, escape = self.plain(ranges), self.escape(rules, ranges)
        return [*([character_class(plain)] if plain else []), *([escape] if escape else [])]

    def escape(self, rules: Rules, ranges: Ranges) -> str | None:
        """EBNF for an escape of one of the characters, or None if none of them needs one."""
        if self.plain(ranges) == ranges:
            return None
        short = ranges_of(code for each, code in _SHORT_ESCAPES.items() if holds(ranges, ord(each)))
        options = [character_class(short)] if short else []
        if ranges == EVERYTHING:
            numbered = without(ranges, _ASTRAL)
        else:
            numbered = without(intersection(ranges, _CONTROLS), ranges_of(_SHORT_ESCAPES))
            if len(beyond := intersection(ranges, _BEYOND_ASCII)) <= _MAX_ESCAPED_RANGES:
                numbered += beyond
        if numbered:
            options.append(f'"u" {_hexadecimal(rules, numbered, 4)}')
        if size(intersection(ranges, _ASTRAL)) == size(_ASTRAL):
            options.append(_SURROGATE_PAIR)
        return f"{literal('\\')} {rules.add(*options)}"


JSON_STRING = Spelling('"', '"', is_escaped=True)


def _hexadecimal(rules: Rules, numbers: Ranges, width: int) -> str:
    """EBNF for the numbers in hexadecimal, with exactly `width` digits."""
    unit = 16 ** (width - 1)
    if size(numbers) == 16 * unit:
        return " ".join([_HEX] * width)
    digits: defaultdict[Ranges, str] = defaultdict(str)
    for digit in range(16):
        start = digit * unit
        if own := intersection(numbers, ((start, start + unit - 1),)):
            digits[union((low - start, high - start) for low, high in own)] += f"{digit:x}{digit:X}"
    return rules.add(
        *(
            f"{character_class(ranges_of(first))} {_hexadecimal(rules, rest, width - 1)}"
            if width > 1
            else character_class(ranges_of(first))
            for rest, first in digits.items()
        )
    )
