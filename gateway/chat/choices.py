"""From the scores of options to probabilities and a pick."""

import math
import random
from collections.abc import Sequence

from schemas.generation import LOWEST_LOGPROB, ChoiceLogprob


def distribution(
    options: Sequence[str], token_logprobs: Sequence[Sequence[float]]
) -> list[ChoiceLogprob]:
    logprobs = [max(math.fsum(tokens), LOWEST_LOGPROB) for tokens in token_logprobs]
    best = max(logprobs)
    weights = [math.exp(logprob - best) for logprob in logprobs]
    total = math.fsum(weights)
    return [
        {"choice": option, "logprob": logprob, "probability": weight / total}
        for option, logprob, weight in zip(options, logprobs, weights, strict=True)
    ]


def choose(scored: Sequence[ChoiceLogprob], temperature: float, seed: int) -> int:
    """The index of the best option at temperature 0, and otherwise a draw."""
    weights = [entry["probability"] for entry in scored]
    if temperature == 0:
        return weights.index(max(weights))
    return random.Random(seed).choices(range(len(scored)), weights)[0]
