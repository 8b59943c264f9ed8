"""Draws tokens on the host, exactly and with no sort of the vocabulary."""

import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from backends.base import Sampling
from backends.local.sampling import Draw

_BLOCK = 256
_ALMOST_ONE = 1 - 2**-40


def draw_tokens(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """A `Drawing`. It skips the draws that follow a wrong guess."""
    table, tokens, is_valid = logits.cpu(), [0] * len(draws), True
    for at, draw in enumerate(draws):
        if is_valid := draw.follows is None or (is_valid and tokens[at - 1] == draw.follows):
            tokens[at] = _draw(restricted(table[draw.row], draw), draw)
    return torch.tensor(tokens).to(logits.device)


def restricted(logits: Tensor, draw: Draw) -> Tensor:
    """One row in float32, healed, masked and edited. The row that was given stays raw."""
    logits = logits.to(torch.float32, copy=draw.edits is not None or draw.mask is not None)
    row = logits.numpy()
    if draw.mask is not None:
        if draw.prefixes:
            draw.prefixes.heal(row, draw.mask)
        # xgrammar's own kernel is slower on a sparse mask, and can write past the end of the row.
        is_banned = np.unpackbits(~draw.mask.view(np.uint8), count=len(row), bitorder="little")
        np.putmask(row, is_banned.view(np.bool_), -np.inf)
    if draw.edits is not None:
        tokens, bias, penalty, offset = draw.edits.T
        places = tokens.astype(np.int64)
        values = row[places] + bias
        with np.errstate(over="ignore"):  # Some models rule tokens out with the lowest float.
            row[places] = np.where(values > 0, values / penalty, values * penalty) - offset
    return logits


def _draw(logits: Tensor, draw: Draw) -> int:
    settings = draw.settings
    if settings.is_greedy:
        return int(logits.numpy().argmax())  # numpy's is ten times as fast as torch's.
    numbers = random.Random(draw.position << 64 | settings.seed)
    if not settings.top_k or settings.top_k >= len(logits):
        return _by_rejection(logits, settings, numbers)
    # Tokens that tie for the last place all stay, as in transformers.
    least = logits.topk(settings.top_k).values[-1].item()
    kept = np.flatnonzero(logits.numpy() >= least)
    return int(kept[_by_rejection(logits[kept], settings, numbers)]) if len(kept) else 0


def _by_rejection(logits: Tensor, settings: Sampling, numbers: random.Random) -> int:
    """A token is in the nucleus if those ranked above it don't fill it. Ties rank by id.

    A rejected token rules out all that rank below it, so the candidates shrink fast and always
    include the whole nucleus.
    """
    weights = (logits / settings.temperature).softmax(-1).numpy()
    if settings.min_p:
        weights = weights * (weights >= weights.max() * settings.min_p)
    while True:
        token = _land(weights, numbers.random())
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
