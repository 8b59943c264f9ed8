"""Where a constrained reply leaves an engine's call, so that forced text takes no decode steps.

The gateway writes that text itself, and the next call has it at the end of its prompt.
"""

import codecs
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from backends.base import Generation, Grammar
from backends.ebnf import Choice, Literal, UnsupportedGrammarError, parse_rules
from backends.grammar_mask import GrammarMask
from backends.remainder import Remainder, Rules
from backends.vocabulary import Vocabulary, shared_length
from schemas.errors import InvalidRequestError

# Quotes and spaces also open a value, so a pause at those would mostly find nothing to skip.
_PAUSE_CHARACTERS = frozenset(",;{<\n")
_SHORTEST_PAUSED_TEXT = 6
# Pauses end once they outnumber the tokens that they have skipped by this many.
_SPARE_PAUSES = 2
_MOST_OPTIONS = 256
_CHARACTERS_PER_TOKEN = 12
# A remainder is followed on the event loop, so its work is held to about that of the masks.
_WORK_PER_TOKEN = 1000
# Of the work at which a remainder fails. It must still be there when it is found too costly.
_OVERDRAFT_SHARE = 8


@dataclass(frozen=True)
class Skipping:
    """How an engine's call may be ended early. With neither, only a reply's end is skipped."""

    pauses: bool = False
    """It stops exactly at a stop string or a token limit, and goes on from its cache."""
    cancels_for: int | None = None
    """The fewest forced tokens that are worth a cancelled call and a new one."""


@dataclass(frozen=True)
class Outline:
    """What skipping needs to know about a grammar, worked out once."""

    rules: Rules
    pause_at: frozenset[str]
    """Characters that start a long literal."""
    horizon: int | None
    """For a choice of texts, how many tokens tell each option from the others."""


def outline(grammar: Grammar, vocabulary: Vocabulary) -> Outline | None:
    """None for a grammar that only an engine can follow. Blocks while it parses."""
    try:
        rules = Rules(parse_rules(grammar.ebnf))
        Remainder(rules).check_rules()
    except UnsupportedGrammarError:
        return None
    texts = (text for body in rules.bodies.values() for text in _literal_texts(body))
    starts = {text[0] for text in texts if len(text) >= _SHORTEST_PAUSED_TEXT}
    return Outline(rules, _PAUSE_CHARACTERS & starts, _horizon(rules.bodies["root"], vocabulary))


def _literal_texts(choice: Choice) -> Iterator[str]:
    for symbols in choice.alternatives:
        for _, run in groupby(symbols, type):
            yield "".join(each.text for each in run if isinstance(each, Literal))
        for symbol in symbols:
            if isinstance(inner := getattr(symbol, "item", symbol), Choice):
                yield from _literal_texts(inner)


def _horizon(root: Choice, vocabulary: Vocabulary) -> int | None:
    alone = (symbols[0] for symbols in root.alternatives if len(symbols) == 1)
    # A call that is cut inside a character could not be taken up.
    options = sorted(
        each.text for each in alone if isinstance(each, Literal) and each.text.isascii()
    )
    if not len(options) == len(root.alternatives) <= _MOST_OPTIONS:
        return None
    texts = [option.encode() for option in options]
    needs = []
    for at, option in enumerate(options):
        neighbours = [*texts[max(0, at - 1) : at], *texts[at + 1 : at + 2]]
        shared = max((shared_length([texts[at], other]) for other in neighbours), default=0)
        ends = accumulate(len(vocabulary.text(token)) for token in vocabulary.spell(option) or ())
        needs.append(bisect_right(list(ends), shared) + 1)
    return max(needs)


def can_skip(generation: Generation) -> bool:
    """False if a new call would lose something: log-probabilities, or an engine's counts."""
    sampling = generation.sampling
    counts = sampling.presence_penalty or sampling.frequency_penalty or generation.min_tokens
    return generation.alternatives is None and not counts and sampling.repetition_penalty == 1


class Skipper:
    """One reply's place in its grammar, and whether a new call would pay there."""

    def __init__(self, outline: Outline, skipping: Skipping, vocabulary: Vocabulary) -> None:
        self._outline = outline
        self._skipping = skipping
        self._vocabulary = vocabulary
        self._remainder: Remainder | None = Remainder(outline.rules)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._allowance = self._overdraft = outline.rules.limit // _OVERDRAFT_SHARE
        self._spare_pauses = _SPARE_PAUSES
        self._is_pausing = False
        self._is_retired = False
        """The grammar has proved too costly to follow, so the engine writes the rest."""

    def read(self, tokens: Sequence[int]) -> None:
        if self._remainder is None or self._is_retired:
            self._remainder = None
            return
        earned = min(self._allowance, self._remainder.work + self._overdraft)
        self._allowance = earned + _WORK_PER_TOKEN * len(tokens)
        try:
            self._remainder.read(self._decoder.decode(self._vocabulary.text_of(tokens)))
        except UnsupportedGrammarError:
            self._remainder = None

    def wants_new_call(self) -> bool:
        """Whether the running call should be cancelled after the last token that was read."""
        if self._remainder is None or self._is_retired or self._decoder.getstate()[0]:
            return False
        if self._remainder.work > self._allowance:
            # A call that may pause needs a remainder, so one that won't must take its place.
            self._is_retired = True
            return self._is_pausing
        if not (least := self._skipping.cancels_for):
            return False
        try:
            text = self._remainder.forced(least * _CHARACTERS_PER_TOKEN)
        except UnsupportedGrammarError:
            return False
        # The last token is left to the model, which may run it on past the forced text.
        return len(text) > least and len(self._vocabulary.spell(text) or ()) > least

    def skip(self, mask: GrammarMask, room: int) -> list[int]:
        """The forced tokens that come next, which both it and the mask accept."""
        forced = [] if self._is_retired else mask.jump(room)
        self._spare_pauses += len(forced) - 1
        if forced:
            self.read(forced)
        return forced

    def grammar(self) -> Grammar:
        """The grammar of the rest of the reply."""
        try:
            if self._remainder:
                return Grammar(self._remainder.ebnf())
        except UnsupportedGrammarError:
            pass
        raise InvalidRequestError("The grammar is too ambiguous to go on with in a new call.")

    def pauses(self, *, keeps_cache: bool) -> frozenset[str]:
        """The stop strings of a call that starts now."""
        pays = keeps_cache and self._spare_pauses >= 0 and not self._is_retired
        pauses = self._outline.pause_at if pays and self._skipping.pauses else frozenset()
        self._is_pausing = bool(pauses)
        return pauses

    def horizon(self, written: int) -> int | None:
        """How many more tokens should settle a choice. An engine would run on for a step or two."""
        if self._skipping == Skipping() or not (horizon := self._outline.horizon):
            return None
        return horizon - written if horizon > written else None
