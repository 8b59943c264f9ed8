"""Writes automata and expressions as EBNF.

The form matters. xgrammar computes a mask in microseconds for a right-recursive rule or a repeated
character class, and in tens of milliseconds for a repeated choice such as `(plain | escape)*`.
"""

from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto
from functools import cache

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
from gateway.constraints.text.runs import LONGEST_EXACT_MINIMUM, miscounts
from gateway.constraints.text.spelling import Spelling

_PUNCTUATION = "#%-./:?@_"
# xgrammar counts in 32 bits, and no reply is this long.
_MAX_COUNT = 10**9


class AfterEscape(Enum):
    """What a run does about an escape that it can't count."""

    BANNED = auto()
    """There are no escapes. Every text is valid, but some valid ones are lost."""
    RECOUNTED = auto()
    """The count starts again after each one, so that a text that runs on still ends."""
    UNCOUNTED = auto()
    """The rest of the text is free, because a guard will close it at its limit."""


class Writer:
    """Writes the rules for texts of one spelling. Its methods return a rule's name."""

    def __init__(self, rules: Rules, spelling: Spelling) -> None:
        self._rules = rules
        self._spelling = spelling
        self._rest = cache(self._write_rest)

    def automaton(self, states: Mapping[int, State], after_escape: AfterEscape) -> str:
        # The closer goes inside: xgrammar is slow on tokens that run past the end of a rule.
        names = {number: self._rules.reserve() for number in states}
        for number, state in states.items():
            options = [literal(self._spelling.closer)] if state.accepts else []
            for target, ranges in state.moves.items():
                if state.run:
                    steps = list(map(literal, characters_of(ranges)))
                else:
                    steps = self._spelling.characters(self._rules, ranges)
                options += [f"{step} {names[target]}" for step in steps]
            if state.run:
                options = self._run(state.run, tuple(options), after_escape)
            self._rules.define(names[number], options)
        return self._rules.add(f"{literal(self._spelling.opener)} {names[0]}")

    def _run(self, run: Run, exits: tuple[str, ...], after_escape: AfterEscape) -> list[str]:
        """The ways to write the run and one of its exits: by where its first escape is, if any."""
        options = [f"{self._counted(run)} {each}" for each in exits]
        escape = self._spelling.escape(self._rules, run.ranges)
        is_banned = after_escape is AfterEscape.BANNED and miscounts(run, self._spelling)
        if escape is None or is_banned or run.most == 0:
            return options
        recount = run.most if after_escape is AfterEscape.RECOUNTED else None
        early = max(run.least - 1, 0) if run.least <= LONGEST_EXACT_MINIMUM else 0
        for before in range(early + 1):
            most = before if before < early else run.most and run.most - 1
            rest = self._rest(Run(run.ranges, early - before, recount), exits)
            options.append(f"{self._counted(Run(run.ranges, before, most))} {escape} {rest}")
        return options

    def _write_rest(self, run: Run, exits: tuple[str, ...]) -> str:
        """What may follow an escape."""
        if run.least:
            return self._rules.add(*self._run(run, exits, AfterEscape.RECOUNTED))
        name = self._rules.reserve()
        if run.most:
            counted = self._counted(replace(run, most=run.most - 1))
            escape = self._spelling.escape(self._rules, run.ranges)
            options = [f"{counted} {each}" for each in (*exits, f"{escape} {name}")]
        else:
            steps = self._spelling.characters(self._rules, run.ranges)
            options = [*exits, *(f"{step} {name}" for step in steps)]
        self._rules.define(name, options)
        return name

    def expression(self, regex: Regex) -> str:
        """The expression as it stands. Counted characters come with no escapes."""
        opener, closer = literal(self._spelling.opener), literal(self._spelling.closer)
        options = regex.options if isinstance(regex, Alternation) else [regex]
        return self._rules.add(*(f"{opener} {self._inline(each)} {closer}" for each in options))

    def _inline(self, regex: Regex) -> str:
        match regex:
            case Characters(((low, high),)) if low == high and chr(low) in _PUNCTUATION:
                return literal(chr(low))
            case Characters(ranges):
                return self._rules.add(*self._spelling.characters(self._rules, self._safe(ranges)))
            case Concatenation(items):
                return " ".join(map(self._inline, items)) or '""'
            case Alternation(options):
                return self._rules.add(*map(self._inline, options))
            case Repetition(Characters(ranges), least, most) if self._spelling.plain(ranges):
                return self._counted(Run(self._safe(ranges), least, most))
            case Repetition(item, least, most):
                return repeated(self._rules.add(self._inline(item)), least, most)
        raise UnenforceableError("its lookaround is too intricate")

    def _counted(self, run: Run) -> str:
        """The run without its escapes, in the form that xgrammar handles quickly."""
        negated = character_class(complement(self._spelling.plain(run.ranges)), negated=True)
        most = run.most and min(run.most, _MAX_COUNT)
        # Without its count, the class would cost a pass over the vocabulary.
        return f"{negated}{{1,1}}" if run.least == most == 1 else repeated(negated, run.least, most)

    def _safe(self, ranges: Ranges) -> Ranges:
        """Outside an automaton, the closer is kept out by banning its first character."""
        if not ranges:
            raise UnenforceableError("it has a class that no character is in")
        if not (safe := without(ranges, ranges_of(self._spelling.banned[:1]))):
            raise UnenforceableError("this model's format for tool calls can't hold such a text")
        return safe
