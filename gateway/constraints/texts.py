"""Rules for text: patterns and lengths, spelled as a JSON string or as it is.

The form matters. xgrammar computes a mask in microseconds for a right-recursive rule or a repeated
character class, and in tens of milliseconds for a repeated choice such as `(plain | escape)*`. It
compiles a counted class hundreds of times faster if the class is negated and a literal follows.
"""

import json
from dataclasses import dataclass

from gateway.constraints.automaton import State, determinise
from gateway.constraints.ebnf import (
    Ranges,
    Rules,
    UnenforceableError,
    character_class,
    literal,
    repeated,
)
from gateway.constraints.lengths import lengthened, shortened
from gateway.constraints.regex import (
    ANYTHING,
    EVERYTHING,
    Alternation,
    Characters,
    Concatenation,
    Regex,
    Repetition,
    complement,
    exactly,
    ranges_of,
    widths,
    without,
)

# Each state can cost a pass over the vocabulary when the grammar is compiled.
_MAX_STATES = 200
_LONGEST_COUNTED_MINIMUM = 32
_MUST_ESCAPE = ((0, 0x1F), *ranges_of('"\\'))
_PUNCTUATION = "#%-./:?@_"
_HEX = "[0-9a-fA-F]"
# One character each: a surrogate only comes in a pair.
_UNICODE_ESCAPE = (
    rf'"\\u" ([0-9a-cA-CefEF] {_HEX} {_HEX} {_HEX} | [dD] [0-7] {_HEX} {_HEX}'
    rf' | [dD] [89abAB] {_HEX} {_HEX} "\\u" [dD] [c-fC-F] {_HEX} {_HEX})'
)


@dataclass(frozen=True)
class Spelling:
    """How a text is written down. One that isn't escaped can't contain its closer."""

    opener: str = ""
    closer: str = ""
    is_escaped: bool = False

    @property
    def banned(self) -> str:
        # Without its last character, which the real closer's first could stand in for.
        return self.closer[:-1]

    def of(self, text: str) -> str | None:
        if self.is_escaped:
            return json.dumps(text, ensure_ascii=False)
        return None if self.closer and self.banned in text else self.opener + text + self.closer


JSON_STRING = Spelling('"', '"', is_escaped=True)


@dataclass(frozen=True)
class Text:
    matching: tuple[Regex, ...] = ()
    missing: tuple[Regex, ...] = ()
    shortest: int = 0
    longest: int | None = None


def text_rule(rules: Rules, text: Text, spelling: Spelling) -> str | None:
    """None if no text fits."""
    if text.longest is not None and text.shortest > text.longest:
        return None
    writer = _Writer(rules, spelling)
    has_no_pattern = not text.matching and not text.missing
    if has_no_pattern and (text.longest is not None or text.shortest > _LONGEST_COUNTED_MINIMUM):
        return writer.expression(Repetition(Characters(EVERYTHING), text.shortest, text.longest))

    matching, missing = text.matching or (ANYTHING,), text.missing
    if not any(_fits(regex, text) for regex in matching):
        matching += (Repetition(Characters(EVERYTHING), text.shortest, text.longest),)
    if spelling.closer and not spelling.is_escaped:
        missing += (Concatenation((ANYTHING, exactly(spelling.banned), ANYTHING)),)
    if (states := determinise(matching, missing, _MAX_STATES)) is not None:
        return writer.automaton(states) if states else None
    if len(text.matching) == 1 and not text.missing:
        regex = lengthened(text.matching[0], text.shortest)
        regex = regex if text.longest is None else shortened(regex, text.longest)
        if _fits(regex, text):
            return writer.expression(regex)
    raise UnenforceableError("together with the other limits on this text, it is too intricate")


def _fits(regex: Regex, text: Text) -> bool:
    shortest, longest = widths(regex)
    return shortest >= text.shortest and (text.longest is None or longest <= text.longest)


class _Writer:
    def __init__(self, rules: Rules, spelling: Spelling) -> None:
        self._rules = rules
        self._spelling = spelling

    def automaton(self, states: dict[int, State]) -> str:
        # The closer goes inside: xgrammar is slow on tokens that run past the end of a rule.
        names = {number: self._rules.reserve() for number in states}
        for number, state in states.items():
            steps = [
                f"{character} {names[target]}"
                for target, ranges in state.moves.items()
                for character in self._characters(ranges)
            ]
            ending = [literal(self._spelling.closer)] if state.accepts else []
            self._rules.define(names[number], ending + steps)
        return self._rules.add(f"{literal(self._spelling.opener)} {names[0]}")

    def expression(self, regex: Regex) -> str:
        opener, closer = literal(self._spelling.opener), literal(self._spelling.closer)
        options = regex.options if isinstance(regex, Alternation) else [regex]
        return self._rules.add(*(f"{opener} {self._inline(each)} {closer}" for each in options))

    def _inline(self, regex: Regex) -> str:
        match regex:
            case Characters(((low, high),)) if low == high and chr(low) in _PUNCTUATION:
                return literal(chr(low))
            case Characters(ranges):
                return self._rules.add(*self._characters(self._safe(ranges)))
            case Concatenation(items):
                return " ".join(map(self._inline, items)) or '""'
            case Alternation(options):
                return self._rules.add(*map(self._inline, options))
            case Repetition(Characters(ranges), least, most):
                return repeated(self._counted(self._safe(ranges)), least, most)
            case Repetition(item, least, most):
                return repeated(self._rules.add(self._inline(item)), least, most)

    def _counted(self, ranges: Ranges) -> str:
        """Counted characters come with no escapes if they can, to keep the fast form."""
        if plain := without(ranges, _MUST_ESCAPE) if self._spelling.is_escaped else ranges:
            return character_class(complement(plain), negated=True)
        return self._characters(ranges)[0]

    def _safe(self, ranges: Ranges) -> Ranges:
        """Outside an automaton, the closer is kept out by banning its first character."""
        if self._spelling.is_escaped:
            return ranges
        if not (safe := without(ranges, ranges_of(self._spelling.closer[:1]))):
            raise UnenforceableError("this model's format for tool calls can't hold such a text")
        return safe

    def _characters(self, ranges: Ranges) -> list[str]:
        if not self._spelling.is_escaped:
            return [character_class(ranges)]
        plain = without(ranges, _MUST_ESCAPE)
        codes = [code for low, high in without(ranges, plain) for code in range(low, high + 1)]
        escapes = [json.dumps(chr(code))[1:-1] for code in codes]
        if ranges == EVERYTHING:
            options = [r'"\\" [\u0022\u002f\u005cbfnrt]', _UNICODE_ESCAPE]
        else:
            short = [escape for escape in escapes if len(escape) == 2]
            options = list(map(literal, short if short or plain else escapes))
        spellings = [character_class(plain)] if plain else []
        return [*spellings, self._rules.add(*options)] if options else spellings
