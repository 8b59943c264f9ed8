"""From the scores of options to probabilities and a pick."""

import math
import random
from collections.abc import Sequence
from itertools import accumulate

from backends.base import Sampling
from gateway.chat.option_tree import OptionTree
from schemas.generation import LOWEST_LOGPROB, ChoiceLogprob

# `top_k` and `top_p` count only options that are at least this likely beside the best.
_NEGLIGIBLE = 1e-4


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


async def search(tree: OptionTree, sampling: Sampling) -> int:
    """The index of the likeliest option, or a draw in which whole options stand in for tokens."""
    source, temperature, zeros = random.Random(sampling.seed), sampling.temperature, [0] * len(tree)
    if sampling.is_greedy:
        return min(await tree.search(zeros))
    if (sampling.top_k or len(tree)) >= len(tree) and sampling.top_p == 1 and not sampling.min_p:
        # With Gumbel noise on each score, the best option is an exact draw.
        return min(await tree.search([temperature * _gumbel(source) for _ in zeros]))
    logprobs = await tree.search(zeros, margin=-temperature * math.log(_NEGLIGIBLE))
    ranked = sorted(logprobs, key=logprobs.__getitem__, reverse=True)
    shares = _truncated([logprobs[option] / temperature for option in ranked], sampling)
    return source.choices(ranked[: len(shares)], shares)[0]


def _gumbel(source: random.Random) -> float:
    return -math.log(source.expovariate() or math.ulp(0))


def _truncated(logits: Sequence[float], sampling: Sampling) -> list[float]:
    """The probabilities that `top_k`, `top_p` and `min_p` keep, for logits in falling order."""
    last = logits[: sampling.top_k][-1]
    shares = softmax([logit for logit in logits if logit >= last])
    return [
        share
        for share, above in zip(shares, accumulate(shares, initial=0.0), strict=False)
        if above < sampling.top_p and share >= sampling.min_p * shares[0]
    ]
