"""Writes automata and expressions as EBNF.

The form matters. xgrammar computes a mask in microseconds for a right-recursive rule or a repeated
character class, and in tens of milliseconds for a repeated choice such as `(plain | escape)*`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from gateway.constraints.ebnf import (
    Ranges,
    Rules,
    UnenforceableError,
    character_class,
    literal,
    repeated,
)
from gateway.constraints.text.automaton import Run, State
from gateway.constraints.text.characters import characters_of, complement, ranges_of, without
from gateway.constraints.text.regex import Alternation, Characters, Concatenation, Regex, Repetition
from gateway.constraints.text.spelling import Spelling

_PUNCTUATION = "#%-./:?@_"


class AfterEscape(Enum):
    """What a run does about an escape, which it can't count."""

    BANNED = auto()
    """There are no escapes. Every text is valid, but some valid ones are lost."""
    RECOUNTED = auto()
    """The count starts again after each one, so that a text that runs on still ends."""
    UNCOUNTED = auto()
    """The rest of the text is free, because a guard will close it at its limit."""


@dataclass(frozen=True)
class Writer:
    rules: Rules
    spelling: Spelling

    def automaton(self, states: Mapping[int, State], after_escape: AfterEscape) -> str:
        # The closer goes inside: xgrammar is slow on tokens that run past the end of a rule.
        names = {number: self.rules.reserve() for number in states}
        for number, state in states.items():
            options = [literal(self.spelling.closer)] if state.accepts else []
            for target, ranges in state.moves.items():
                if state.run:
                    steps = list(map(literal, characters_of(ranges)))
                else:
                    steps = self.spelling.characters(self.rules, ranges)
                options += [f"{step} {names[target]}" for step in steps]
            if state.run:
                options = self._run(state.run, options, after_escape)
            self.rules.define(names[number], options)
        return self.rules.add(f"{literal(self.spelling.opener)} {names[0]}")

    def _run(self, run: Run, exits: list[str], after_escape: AfterEscape) -> list[str]:
        counted = self._counted(run.ranges)
        options = [f"{repeated(counted, run.least, run.most)} {each}" for each in exits]
        if after_escape is AfterEscape.BANNED or run.most == 0:
            return options
        if (escape := self.spelling.escape(self.rules, run.ranges)) is None:
            return options
        rest, shorter = self.rules.reserve(), repeated(counted, 0, run.most and run.most - 1)
        if after_escape is AfterEscape.RECOUNTED and run.most:
            self.rules.define(rest, [f"{shorter} {each}" for each in (*exits, f"{escape} {rest}")])
        else:
            steps = self.spelling.characters(self.rules, run.ranges)
            self.rules.define(rest, [*exits, *(f"{step} {rest}" for step in steps)])
        return [*options, f"{shorter} {escape} {rest}"]

    def expression(self, regex: Regex) -> str:
        """The expression as it stands. Counted characters come with no escapes."""
        opener, closer = literal(self.spelling.opener), literal(self.spelling.closer)
        options = regex.options if isinstance(regex, Alternation) else [regex]
        return self.rules.add(*(f"{opener} {self._inline(each)} {closer}" for each in options))

    def _inline(self, regex: Regex) -> str:
        match regex:
            case Characters(((low, high),)) if low == high and chr(low) in _PUNCTUATION:
                return literal(chr(low))
            case Characters(ranges):
                return self.rules.add(*self.spelling.characters(self.rules, self._safe(ranges)))
            case Concatenation(items):
                return " ".join(map(self._inline, items)) or '""'
            case Alternation(options):
                return self.rules.add(*map(self._inline, options))
            case Repetition(Characters(ranges), least, most) if self.spelling.plain(ranges):
                return repeated(self._counted(self._safe(ranges)), least, most)
            case Repetition(item, least, most):
                return repeated(self.rules.add(self._inline(item)), least, most)
        raise UnenforceableError("its lookaround is too intricate")

    def _counted(self, ranges: Ranges) -> str:
        return character_class(complement(self.spelling.plain(ranges)), negated=True)

    def _safe(self, ranges: Ranges) -> Ranges:
        """Outside an automaton, the closer is kept out by banning its first character."""
        if not ranges:
            raise UnenforceableError("it has a class that no character is in")
        if not (safe := without(ranges, ranges_of(self.spelling.banned[:1]))):
            raise UnenforceableError("this model's format for tool calls can't hold such a text")
        return safe
