"""Chooses the grammar for a text that has patterns and bounds on its length.

The first choice is an exact automaton. If that would be slow to compile, a guarded grammar allows
more than the text does, as little more as it can. A grammar with no guard allows less, or refuses.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

from gateway.constraints.ebnf import Loose, Rules, UnenforceableError
from gateway.constraints.text.automaton import Run, State
from gateway.constraints.text.determinise import determinise
from gateway.constraints.text.lengths import lengthened, shortened
from gateway.constraints.text.regex import (
    ANY_CHARACTER,
    ANYTHING,
    Characters,
    Concatenation,
    Lookaround,
    Regex,
    Repetition,
    Subset,
    Widening,
    exactly,
    nodes,
    widened,
    widths,
)
from gateway.constraints.text.runs import LONGEST_EXACT_MINIMUM, Folded, fold, is_fast
from gateway.constraints.text.spelling import Spelling
from gateway.constraints.text.writer import AfterEscape, Writer

# Costs are those of runs.py. A text gets a share of what its grammar has left.
_GRAMMAR_COST = 3000
_ALWAYS_LEFT = 1000
_CHEAP_SHARE, _COSTLY_SHARE = 0.3, 0.7
# With no guard, the alternative to a slow grammar is a refusal.
_UNGUARDED_COST = 9000
_UNGUARDED_STATES = 200
_LONGEST_UNROLLED = 20


@dataclass(frozen=True)
class Text:
    matching: tuple[Regex, ...] = ()
    missing: tuple[Regex, ...] = ()
    shortest: int = 0
    longest: int | None = None

    @property
    def has_pattern(self) -> bool:
        return bool(self.matching or self.missing)

    def parts(self) -> list[Regex]:
        return [part for regex in (*self.matching, *self.missing) for part in nodes(regex)]

    def fits(self, regex: Regex) -> bool:
        """Whether all the expression's matches are within the bounds."""
        shortest, longest = widths(regex)
        return shortest >= self.shortest and (self.longest is None or longest <= self.longest)

    def widened(self, level: Widening) -> Text:
        matching = tuple(widened(regex, level) for regex in self.matching)
        missing = tuple(widened(regex, level, is_negated=True) for regex in self.missing)
        return replace(self, matching=matching, missing=missing)


def text_rule(rules: Rules, text: Text, spelling: Spelling) -> str | None:
    """The name of the rule for a grammar's one text, or None if no text fits."""
    return Texts(rules).rule(text, spelling)


class Texts:
    """Writes the text rules of one grammar, which share the time that it may take to compile."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._cost_left: float = _GRAMMAR_COST
        self._determinise = cache(determinise)
        self._states = cache(self._find_states)
        self._writer = cache(partial(Writer, rules))
        self._loosened: dict[tuple[Text, Spelling], str] = {}
        self.rule = cache(self._write)
        """The name of the text's rule, or None if no text fits."""

    def _write(self, text: Text, spelling: Spelling) -> str | None:
        if text.longest is not None and text.shortest > text.longest:
            return None
        write = self._guarded if self._rules.is_guarded else self._unguarded
        return write(text, spelling)

    def _guarded(self, text: Text, spelling: Spelling) -> str | None:
        nearer = text.widened(Widening.SUBSETS), text.widened(Widening.LONG_MAXIMUMS)
        minimums = [part.least for part in text.parts() if isinstance(part, Repetition)]
        is_long = max(minimums, default=0) > LONGEST_EXACT_MINIMUM
        for wider, share, may_miscount in _attempts(text):
            # Redraws would seldom reach a long minimum, so the expression as it stands is better.
            if is_long and wider not in nearer and not text.shortest and text.longest is None:
                with suppress(UnenforceableError):
                    return self._unguarded(text, spelling)
            if (wider, spelling) in self._loosened:
                self._rules.loosen(Loose.SCALARS)
                return self._loosened[wider, spelling]
            if (states := self._states(wider, spelling)) == []:
                return None
            cost = self._cost(share)
            if states and (folded := fold(states, spelling, cost, may_miscount=may_miscount)):
                break
        else:
            self._rules.loosen(Loose.SCALARS)
            return self.rule(Text(), spelling)
        if not text.has_pattern and text.shortest <= LONGEST_EXACT_MINIMUM:
            if folded.miscounts:
                self._rules.loosen(Loose.LENGTHS)
            return self._automaton(folded, spelling, AfterEscape.UNCOUNTED)
        rule = self._automaton(folded, spelling, AfterEscape.RECOUNTED)
        if wider != text or folded.miscounts:
            self._rules.loosen(Loose.SCALARS)
            # Such as URIs that differ only in their `maxLength`.
            self._loosened[wider, spelling] = rule
        return rule

    def _unguarded(self, text: Text, spelling: Spelling) -> str | None:
        parts = text.parts()
        for part in parts:
            if isinstance(part, Subset):
                raise UnenforceableError(f"it has {part.feature}")
        is_expression = len(text.matching) <= 1 and not text.missing
        is_expression &= not any(isinstance(part, Lookaround) for part in parts)
        is_counted = text.longest is not None or text.shortest > LONGEST_EXACT_MINIMUM
        if is_counted and not text.has_pattern:
            counted = Repetition(ANY_CHARACTER, text.shortest, text.longest)
            return self._writer(spelling).expression(counted)
        if (states := self._states(text, spelling)) == []:
            return None
        cheap = self._cost(_CHEAP_SHARE)
        for cost, may_miscount in ((cheap, False), (cheap, True), (_UNGUARDED_COST, False)):
            folded = states and fold(states, spelling, cost, may_miscount=may_miscount)
            if folded and (
                folded.cost <= cheap or len(folded.states) <= _UNGUARDED_STATES or not is_expression
            ):
                return self._automaton(folded, spelling, AfterEscape.BANNED)
        if is_expression:
            regex = lengthened(text.matching[0] if text.matching else ANYTHING, text.shortest)
            regex = regex if text.longest is None else shortened(regex, text.longest)
            if text.fits(regex):
                return self._writer(spelling).expression(regex)
        raise UnenforceableError("together with the other limits on this text, it is too intricate")

    def _cost(self, share: float) -> float:
        return share * max(self._cost_left, _ALWAYS_LEFT)

    def _automaton(self, folded: Folded, spelling: Spelling, after_escape: AfterEscape) -> str:
        self._cost_left -= folded.cost
        return self._writer(spelling).automaton(folded.states, after_escape)

    def _find_states(self, text: Text, spelling: Spelling) -> list[State] | None:
        """The text's states, of which there are none if no text fits. None if they are too many."""
        if states := self._single_run(text, spelling):
            return states
        matching, missing = text.matching or (ANYTHING,), text.missing
        if spelling.banned:
            missing += (Concatenation((ANYTHING, exactly(spelling.banned), ANYTHING)),)
        automaton = self._determinise(matching, missing)
        if automaton and not any(map(text.fits, matching)):
            automaton = automaton.within(text.shortest, text.longest)
        return automaton.states() if automaton else None

    def _single_run(self, text: Text, spelling: Spelling) -> list[State] | None:
        """The states of a text that is one repeated class, whose count may be of any size."""
        match text.matching or (ANYTHING,):
            case (Repetition(Characters(ranges), least, most),) if not text.missing:
                least = max(least, text.shortest)
                most = min((n for n in (most, text.longest) if n is not None), default=None)
            case _:
                return None
        if spelling.banned or (most is not None and least > most):
            return None
        # Short counts are left to an automaton, which can count escapes.
        if most is None and least <= 1:
            return None
        if most is not None and most <= _LONGEST_UNROLLED and text.has_pattern:
            return None
        state = State(True, {}, Run(ranges, least, most))
        return [state] if is_fast(state, spelling) else None


def _attempts(text: Text) -> Iterator[tuple[Text, float, bool]]:
    """What to try, best first: a text, its share of the cost, and whether runs may miscount.

    Maximums are given up first, since few replies reach them. Anything else is worth more time.
    """
    if not text.has_pattern:
        yield text, math.inf, True
        return
    nearest, unbounded = text.widened(Widening.SUBSETS), text.widened(Widening.LONG_MAXIMUMS)
    yield nearest, _CHEAP_SHARE, False
    yield nearest, _CHEAP_SHARE, True
    yield replace(nearest, longest=None), _CHEAP_SHARE, True
    yield unbounded, _CHEAP_SHARE, True
    yield replace(unbounded, longest=None), _COSTLY_SHARE, True
    yield replace(unbounded, shortest=0, longest=None), _COSTLY_SHARE, True
    for level in (Widening.LONG_MINIMUMS, Widening.LOOKAROUND):
        simpler = text.widened(level)
        yield Text(simpler.matching, simpler.missing), _COSTLY_SHARE, True
    for regex in text.matching:
        yield Text((widened(regex, Widening.LONG_MINIMUMS),)), _COSTLY_SHARE, True
