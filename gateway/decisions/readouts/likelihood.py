"""How much likelier the state makes each option's own words. It needs no skill with letters."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from operator import truediv
from statistics import fmean

from gateway.chat.model import LanguageModel
from gateway.decisions.asking import Asker
from gateway.decisions.questions import Question
from gateway.decisions.readouts.base import Reading, Situation
from gateway.decisions.readouts.priors import Priors
from gateway.decisions.readouts.wordings import Wording, Writer

# On an empty state, a stronger lean to yes or no is the model's knowledge and not its bias.
_LARGEST_BIAS = 2.0
# An empty state should get a no, so the threshold lies a little above it.
_YES_HANDICAP = 0.3


class Likelihood:
    is_trained = False

    def __init__(self, model: LanguageModel) -> None:
        self.takes_images = model.prompter.takes_images
        self._asker = Asker(model)
        self._writer = Writer(self._asker)
        self._priors = Priors(self._asker)

    @property
    def can_think(self) -> bool:
        return self._asker.can_think

    async def read(self, situation: Situation, questions: Sequence[Question]) -> list[Reading]:
        if self._asker.thinks(situation):
            listings = await asyncio.to_thread(list, map(self._writer.listing, questions))
            return await self._asker.ask(situation, listings)
        plans = await asyncio.to_thread(self._writer.wordings, situation, questions)
        wordings = list(chain.from_iterable(plans))
        queries = [query for each in wordings for query in (each.query, each.control) if query]
        readings = iter(await self._asker.ask(situation, queries))
        empty = [(state, each.query) for each in wordings for state in each.empty_states]
        priors = iter(await self._priors.logprobs(empty, situation))

        def evidence(wording: Wording) -> list[tuple[int, float]]:
            logprobs = next(readings).logits
            if wording.control:
                return _gains(wording, logprobs, [next(readings).logits])
            baselines = list(islice(priors, len(wording.empty_states)))
            return (
                _gains(wording, logprobs, baselines)
                if wording.owners
                else _odds(logprobs, baselines)
            )

        return [_pooled(chain.from_iterable(map(evidence, plan))) for plan in plans]


def _gains(
    wording: Wording, logprobs: Sequence[float], baselines: Sequence[Sequence[float]]
) -> list[tuple[int, float]]:
    """Each option's gain over its baselines, so that words which are likely anyway don't win."""
    gains = (
        own - wording.correction * fmean(others)
        for own, *others in zip(logprobs, *baselines, strict=True)
    )
    # Noise grows with the root of the length, and would make long options look certain.
    scales = (math.sqrt(len(tokens)) for tokens in wording.query.continuations)
    return list(zip(wording.owners, map(truediv, gains, scales, strict=True), strict=True))


def _odds(
    logprobs: Sequence[float], baselines: Sequence[Sequence[float]]
) -> list[tuple[int, float]]:
    no, yes = logprobs
    lean = max(empty_yes - empty_no for empty_no, empty_yes in baselines)
    bias = min(max(lean, -_LARGEST_BIAS), _LARGEST_BIAS) + _YES_HANDICAP
    return [(0, no), (1, yes - bias)]


def _pooled(evidence: Iterable[tuple[int, float]]) -> Reading:
    """An option's name and description say much the same, so they count for less than their sum."""
    by_option: defaultdict[int, list[float]] = defaultdict(list)
    for option, logit in evidence:
        by_option[option].append(logit)
    return Reading([math.fsum(own) / math.sqrt(len(own)) for own in by_option.values()])
