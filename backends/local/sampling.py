"""From logits to tokens, exactly, without sorting the vocabulary."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
import xgrammar
from torch import Tensor

from backends.base import Sampling


class Sampler:
    """One reply's random stream and token history."""

    def __init__(self, settings: Sampling, prompt: Sequence[int], replied: int = 0) -> None:
        self.settings = settings
        self._position = len(prompt)
        self._random: random.Random | None = None
        self._seen = set(prompt) if settings.repetition_penalty != 1 else set()
        self._generated = Counter(prompt[len(prompt) - replied :])
        self._bias: tuple[Tensor, Tensor] | None = None

    def uniform(self) -> float:
        """Draws depend on the position alone, so a reply is the same in one call or several."""
        if self._random is None:
            self._random = random.Random(self._position << 64 | self.settings.seed)
        return self._random.random()

    def record(self, token: int) -> None:
        self._position += 1
        self._random = None
        self._seen.add(token)
        self._generated[token] += 1

    def adjust(self, logits: Tensor) -> None:
        """Applies the bias and the penalties to one row, in place."""
        settings = self.settings
        if settings.logit_bias:
            if self._bias is None:
                self._bias = (
                    torch.tensor(list(settings.logit_bias), device=logits.device),
                    logits.new_tensor(list(settings.logit_bias.values())),
                )
            logits.index_add_(0, *self._bias)
        if (penalty := settings.repetition_penalty) != 1:
            seen = torch.tensor(list(self._seen), device=logits.device)
            values = logits[seen]
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
        if self._generated and (settings.presence_penalty or settings.frequency_penalty):
            counts = logits.new_tensor(list(self._generated.values()))
            penalties = settings.presence_penalty + settings.frequency_penalty * counts
            logits[list(self._generated)] -= penalties


def apply_mask(bits: np.ndarray, logits: Tensor) -> None:
    """Applies a grammar's bitmask to one row, in place."""
    mask = torch.from_numpy(bits).to(logits.device)
    # Its Triton kernel would need a C compiler on the machine.
    backend: Literal["cpu", "torch_native"] = "cpu" if logits.is_cpu else "torch_native"
    row = logits.unsqueeze(0)
    xgrammar.apply_token_bitmask_inplace(row, mask, vocab_size=len(logits), backend=backend)


def pick(logits: Tensor, samplers: Sequence[Sampler]) -> list[int]:
    """One token for each row of `logits`, which is (len(samplers), vocabulary) in float32."""
    drawn = [row for row, sampler in enumerate(samplers) if not sampler.settings.is_greedy]
    if len(drawn) == len(samplers):
        return _draw(logits, samplers)
    tokens: list[int] = logits.argmax(-1).tolist()
    if drawn:
        draws = _draw(logits[drawn], [samplers[row] for row in drawn])
        for row, token in zip(drawn, draws, strict=True):
            tokens[row] = token
    return tokens


def _draw(logits: Tensor, samplers: Sequence[Sampler]) -> list[int]:
    """Top-p by rejection: a token is in the nucleus if those ranked above it don't fill it.

    A rejected token rules out all that rank below it, so the candidates shrink fast and always
    include the whole nucleus. Equal weights rank by token id.
    """
    settings = [sampler.settings for sampler in samplers]
    size = logits.shape[-1]

    def column(values: Sequence[float]) -> Tensor:
        return logits.new_tensor(values).unsqueeze(1)

    weights = (logits / column([each.temperature for each in settings])).softmax(-1)
    for row, each in enumerate(settings):
        if each.top_k is not None and each.top_k < size:
            values, best = weights[row].topk(each.top_k, sorted=False)
            weights[row].zero_().scatter_(0, best, values)
    nucleus = weights.sum(-1, keepdim=True) * column([each.top_p for each in settings])
    if any(each.min_p for each in settings):
        floor = weights.amax(-1, keepdim=True) * column([each.min_p for each in settings])
        weights *= weights >= floor

    ids = torch.arange(size, device=logits.device)
    picked: dict[int, int] = {}
    pending = list(range(len(samplers)))
    while True:
        cumulative = weights.cumsum(-1)
        points = cumulative[:, -1:] * column([samplers[row].uniform() for row in pending])
        tokens = torch.searchsorted(cumulative, points, right=True).clamp_max_(size - 1)
        weight = weights.gather(1, tokens)
        above = weights * ((weights > weight) | ((weights == weight) & (ids < tokens)))
        # Rounding can land a point on a token of no weight, which a mask may have forbidden.
        rejected = ((weight == 0) | (above.sum(-1, keepdim=True) > nucleus)).squeeze(1)
        picked.update(zip(pending, tokens.squeeze(1).tolist(), strict=True))
        pending = [row for row, again in zip(pending, rejected.tolist(), strict=True) if again]
        if not pending:
            return list(picked.values())
        weights, nucleus = above[rejected], nucleus[rejected]
