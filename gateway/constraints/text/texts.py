"""Rules for a text with patterns and bounds on its length."""

from dataclasses import dataclass
from typing import NamedTuple

from gateway.constraints.grammar.characters import holds, ranges_of, without
from gateway.constraints.grammar.rules import At, Repeat, Rule, Rules, Sequence
from gateway.constraints.text.automaton import determinise
from gateway.constraints.text.machines import Lengths, Run, any_character, automaton
from gateway.constraints.text.regex import (
    ANYTHING,
    Alternation,
    Characters,
    Concatenation,
    Look,
    Regex,
    Repetition,
    exactly,
    parts,
    widths,
)
from gateway.constraints.text.spelling import Spelling


@dataclass(frozen=True)
class Text:
    matching: tuple[Regex, ...] = ()
    missing: tuple[Regex, ...] = ()
    shortest: int = 0
    longest: int | None = None


class Written(NamedTuple):
    rule: Rule | None
    """None if nothing is valid."""
    is_wider: bool = False
    """Whether it also allows what is invalid, so that its user must add a check."""


def text_rule(rules: Rules, text: Text, spelling: Spelling) -> Written:
    matching, lengths = text.matching or (ANYTHING,), (text.shortest, text.longest)
    if text.longest is not None and text.shortest > text.longest:
        return Written(None)
    if exact := _by_machine(rules, matching, text.missing, lengths, spelling):
        return exact
    is_all = len(matching) == 1 and not text.missing
    for regex in () if is_all else matching:
        if partial := _by_machine(rules, (regex,), (), lengths, spelling):
            return Written(partial.rule, is_wider=True)
    regex = matching[0]
    shortest, longest = widths(regex)
    fits = shortest >= text.shortest and (text.longest is None or longest <= text.longest)
    looks = any(isinstance(part, Look) for part in parts(regex))
    rule = rules.add((spelling.opener, *_as_written(rules, regex, spelling), spelling.closer))
    return Written(rule, is_wider=looks or not (is_all and fits))


def _by_machine(
    rules: Rules,
    matching: tuple[Regex, ...],
    missing: tuple[Regex, ...],
    lengths: Lengths,
    spelling: Spelling,
) -> Written | None:
    """None if the machine would be too large."""
    match matching, missing:
        case (Repetition(Characters(ranges), least, most),), () if spelling.plain(ranges) and not (
            spelling.banned and holds(ranges, ord(spelling.banned[0]))
        ):
            least = max(least, lengths[0])
            most = min((each for each in (most, lengths[1]) if each is not None), default=None)
            if most is not None and least > most:
                return Written(None)
            run = Run(spelling.plain(ranges), spelling.escapes(rules, ranges), spelling.closer)
            return Written(rules.add((spelling.opener, At(rules.shared(run), (least, most)))))
    if spelling.banned:
        missing += (Concatenation((ANYTHING, exactly(spelling.banned), ANYTHING)),)
    states = determinise(matching, missing)
    if states is None or (machine := automaton(rules, states, lengths, spelling)) is None:
        return None
    if not machine.is_live(machine.start):
        return Written(None)
    return Written(rules.add((spelling.opener, At(machine, machine.start))))


def _as_written(rules: Rules, regex: Regex, spelling: Spelling) -> Sequence:
    """The expression itself as a grammar, which may be ambiguous. Lookaround is left out."""
    match regex:
        case Characters(ranges):
            # With no automaton, the closer is kept out by banning its first character.
            safe = without(ranges, ranges_of(spelling.banned[:1]))
            return (any_character(rules, safe, spelling),)
        case Concatenation(items):
            return tuple(symbol for item in items for symbol in _as_written(rules, item, spelling))
        case Alternation(options):
            return (rules.add(*(_as_written(rules, option, spelling) for option in options)),)
        case Repetition(item, least, most):
            inner = _as_written(rules, item, spelling)
            return (Repeat(inner[0] if len(inner) == 1 else rules.add(inner), least, most),)
    return ()
