"""From logits to tokens, exactly."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Literal

import numpy as np
import torch
import xgrammar
from torch import Tensor

from backends.base import Sampling
from backends.local.devices import on_device

Method = Callable[[Tensor, Sequence["Sampler"]], Tensor]

_BLOCK = 256
_ALMOST_ONE = 1 - 2**-40


class Sampler:
    """One reply's random stream and token history."""

    def __init__(self, settings: Sampling, prompt: Sequence[int], replied: int = 0) -> None:
        self.settings = settings
        self._position = len(prompt)
        self._seen = set(prompt) if settings.repetition_penalty != 1 else set()
        self._generated = Counter(prompt[len(prompt) - replied :])
        self._bias: tuple[Tensor, Tensor] | None = None

    def draws(self) -> random.Random:
        """They depend on the position alone, so a reply is the same in one call or several."""
        return random.Random(self._position << 64 | self.settings.seed)

    def record(self, token: int) -> None:
        self._position += 1
        self._seen.add(token)
        self._generated[token] += 1

    def adjust(self, logits: Tensor) -> None:
        """Applies the bias and the penalties to one row, in place."""
        settings, put = self.settings, partial(on_device, device=logits.device)
        if bias := settings.logit_bias:
            self._bias = self._bias or (put([*bias]), put([*bias.values()], dtype=logits.dtype))
            logits.index_add_(0, *self._bias)
        if (penalty := settings.repetition_penalty) != 1:
            seen = put(np.fromiter(self._seen, np.int64))
            values = logits[seen]
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
        if self._generated and (settings.presence_penalty or settings.frequency_penalty):
            counts = put([*self._generated.values()], dtype=logits.dtype)
            penalties = settings.presence_penalty + settings.frequency_penalty * counts
            logits.index_add_(0, put([*self._generated]), penalties, alpha=-1)


def ban(tokens: Collection[int], logits: Tensor) -> None:
    logits.index_fill_(0, on_device(list(tokens), logits.device, torch.long), -torch.inf)


def apply_mask(bits: np.ndarray, logits: Tensor) -> None:
    """Applies a grammar's bitmask to one row, in place."""
    backend: Literal["cpu", "torch_native"] = "cpu" if logits.is_cpu else "torch_native"
    mask, row = on_device(bits, logits.device), logits.unsqueeze(0)
    xgrammar.apply_token_bitmask_inplace(row, mask, vocab_size=len(logits), backend=backend)


def pick(logits: Tensor, samplers: Sequence[Sampler], *, may_wait: bool = True) -> Tensor:
    """One token for each row of `logits`, which is (len(samplers), vocabulary) in float32.

    Unless it `may_wait`, it never reads a value, so a GPU's queue of work is not drained.
    """
    # By `top_k` too, since the order in which `topk` gives ties depends on it.
    methods: defaultdict[tuple[Method, int | None], list[int]] = defaultdict(list)
    for row, sampler in enumerate(samplers):
        top_k = sampler.settings.top_k
        drawing = _draw_by_rejection if top_k is None and may_wait else _draw_from_sorted
        methods[(_best, None) if sampler.settings.is_greedy else (drawing, top_k)].append(row)
    tokens = torch.empty(len(samplers), dtype=torch.long, device=logits.device)
    for (method, _), rows in methods.items():
        if len(methods) == 1:
            return method(logits, samplers)
        places = on_device(rows, logits.device)
        tokens[places] = method(logits[places], [samplers[row] for row in rows])
    return tokens


def _best(logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    # On a CPU, numpy's is ten times as fast.
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def _draw_from_sorted(logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    device, size = logits.device, logits.shape[-1]
    settings = [(s.settings.temperature, s.settings.top_p, s.settings.min_p) for s in samplers]
    temperature, top_p, min_p = on_device(settings, device, torch.float32).split(1, 1)
    best, ids = logits.topk(min(size, samplers[0].settings.top_k or size))
    weights = (best / temperature).softmax(-1)
    is_in_nucleus = (weights.cumsum(-1) - weights <= top_p) | (top_p == 1)
    weights *= is_in_nucleus & (weights >= weights[:, :1] * min_p)
    cumulative = weights.cumsum(-1)
    shares = on_device([[sampler.draws().random()] for sampler in samplers], device)
    ranks = torch.searchsorted(cumulative, cumulative[:, -1:] * shares, right=True)
    # Rounding can land a point past the last token with any weight.
    last = ((weights > 0).sum(-1, keepdim=True) - 1).clamp_min_(0)
    return ids.gather(1, torch.minimum(ranks, last)).squeeze(1)


def _draw_by_rejection(logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    """For a CPU, where sorting the vocabulary would take as long as the forward pass."""
    temperatures = torch.tensor([[sampler.settings.temperature] for sampler in samplers])
    weights = (logits / temperatures).softmax(-1).numpy()
    return torch.tensor(list(map(_draw_one, weights, samplers)))


def _draw_one(weights: np.ndarray, sampler: Sampler) -> int:
    """A token is in the nucleus if those ranked above it don't fill it. Ties rank by id.

    A rejected token rules out all that rank below it, so the candidates shrink fast and always
    include the whole nucleus.
    """
    settings, draws = sampler.settings, sampler.draws()
    if settings.min_p:
        weights = weights * (weights >= weights.max() * settings.min_p)
    while True:
        token = _land(weights, draws.random())
        if settings.top_p == 1:
            return token
        is_above = weights > weights[token]
        is_above[:token] |= weights[:token] == weights[token]
        weights = weights * is_above
        if not weights.sum() > settings.top_p:
            return token


def _land(weights: np.ndarray, share: float) -> int:
    """The token at that share of the total. Summing blocks first avoids a long serial scan."""
    starts = np.arange(0, len(weights), _BLOCK)
    block, share = _step(np.add.reduceat(weights, starts), share)
    return block * _BLOCK + _step(weights[block * _BLOCK :][:_BLOCK], share)[0]


def _step(weights: np.ndarray, share: float) -> tuple[int, float]:
    """An item that has some weight, and how far into it the point lies."""
    ends = weights.cumsum(dtype=np.float64)
    point = min(share, _ALMOST_ONE) * float(ends[-1])
    if not ends[-1] > 0:  # The logits hold NaN, which the engine reports.
        return 0, 0
    index = int(ends.searchsorted(point, side="right"))
    return index, max(0, 1 - float(ends[index] - point) / float(weights[index]))
