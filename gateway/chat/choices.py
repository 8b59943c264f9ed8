"""From the scores of options to probabilities and a pick."""

import math
import random
from collections.abc import Sequence

from schemas.generation import LOWEST_LOGPROB, ChoiceLogprob


def distribution(
    options: Sequence[str], token_logprobs: Sequence[Sequence[float]]
) -> list[ChoiceLogprob]:
    logprobs = [max(math.fsum(tokens), LOWEST_LOGPROB) for tokens in token_logprobs]
    return [
        {"choice": option, "logprob": logprob, "probability": share}
        for option, logprob, share in zip(options, logprobs, softmax(logprobs), strict=True)
    ]


def softmax(logits: Sequence[float]) -> list[float]:
    best = max(logits)
    weights = [math.exp(logit - best) for logit in logits]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def choose(scored: Sequence[ChoiceLogprob], temperature: float, seed: int) -> int:
    """The index of the best option at temperature 0, and otherwise a draw at the temperature."""
    logprobs = [entry["logprob"] for entry in scored]
    best = max(logprobs)
    if temperature == 0:
        return logprobs.index(best)
    weights = [math.exp((logprob - best) / temperature) for logprob in logprobs]
    return random.Random(seed).choices(range(len(scored)), weights)[0]
