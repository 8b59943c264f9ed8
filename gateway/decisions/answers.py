"""A question's probabilities, and the figures that follow from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gateway.decisions.readouts.base import Usage
from schemas.decisions import ReadoutName


@dataclass(frozen=True)
class Answer:
    probabilities: Sequence[float]
    best: int
    thought: str = ""

    @property
    def score(self) -> float:
        return math.fsum(level * share for level, share in enumerate(self.probabilities))

    @property
    def choice_confidence(self) -> float:
        """From 0 when every option is as likely, to 1 when one is certain."""
        count = len(self.probabilities)
        if count == 1:
            return 1.0
        return _clamped((self.probabilities[self.best] * count - 1) / (count - 1))

    @property
    def score_confidence(self) -> float:
        """How much nearer the levels lie to the likeliest than even ones lie to their middle."""
        count = len(self.probabilities)
        if count == 1:
            return 1.0
        levels = enumerate(self.probabilities)
        spread = math.fsum(share * abs(level - self.best) for level, share in levels)
        even_spread = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
        return _clamped(1 - spread / even_spread)


@dataclass(frozen=True)
class Decision:
    readout: ReadoutName
    answers: Sequence[Answer]
    usage: Usage


def _clamped(value: float) -> float:
    return min(1.0, max(0.0, value))
