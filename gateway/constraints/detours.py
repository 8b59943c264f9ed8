"""Writes the grammar under which a reply goes on after a fault. It runs in the sandbox."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from backends.ebnf import UnsupportedGrammarError, parse_rules
from backends.remainder import Remainder, Rules


@dataclass(frozen=True)
class Step:
    """Tokens that spell whole characters, and that the reply could have done without."""

    kept: str
    """The start of their text, which lies before the fault."""
    text: str
    logprob: float

    @property
    def choice(self) -> str:
        """What a detour avoids. Without all of `{"`, healing would still open the object."""
        opening = re.match(r" ?[{\[]", self.text)
        return opening[0] if opening else self.text


@dataclass(frozen=True)
class Detour:
    index: int
    """Of the step at which the reply goes another way."""
    ebnf: str


def likeliest_detour(
    ebnf: str, before: str, steps: Sequence[Step], banned: Collection[str], repeats: Collection[str]
) -> Detour | None:
    """Leaves the steps where the model was likeliest to. None if the grammar forces all of them.

    `banned` and `repeats` are texts that may not follow `before`. A grammar that avoids many free
    texts is slow to compile, so only the repeats that it lists are ruled out.
    """
    try:
        remainder = Remainder(Rules(parse_rules(ebnf)))
        remainder.read(before + steps[0].kept)
        cut = len(steps[0].kept)
        avoided = {*banned, *(each for each in repeats if remainder.lists(each[cut:]))}
        best, most, reached, written = None, -1.0, 1.0, steps[0].kept
        for index, step in enumerate(steps):
            ahead = {each[len(written) :] for each in avoided if each.startswith(written)}
            if grammar := remainder.ebnf_without({step.choice, *ahead} - {""}, step.kept):
                # Where the grammar forces a step, the model's doubts are about nothing.
                chance = math.exp(step.logprob)
                if (leaving := reached * (1 - chance)) > most:
                    best, most = Detour(index, grammar), leaving
                if (reached := reached * chance) <= most:
                    break
            remainder.read(step.text)
            written += step.text
    except UnsupportedGrammarError:
        return None
    return best


def closing_grammar(ebnf: str, before: str, kept: str) -> str | None:
    """The grammar of `kept` and what may follow it, after `before`. None if it can't come there."""
    try:
        remainder = Remainder(Rules(parse_rules(ebnf)))
        remainder.read(before + kept)
        return remainder.ebnf_without(set(), kept)
    except UnsupportedGrammarError:
        return None


def without_empty_array(source: Sequence[str]) -> str | None:
    """From a grammar and its prefix, that grammar less `[]`. None if it has no other array."""
    ebnf, prefix = source
    try:
        remainder = Remainder(Rules(parse_rules(ebnf)))
        others = remainder.ebnf_without({prefix + "[]"}, "")
        remainder.read(prefix + "[")
        return remainder.ebnf_without({"]"}, "") and others
    except UnsupportedGrammarError:
        return None
