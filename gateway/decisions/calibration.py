"""How well probabilities match how often they are right, and the temperature that mends it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from pydantic import ValidationError

from gateway.chat.choices import softmax
from schemas.calibration import Calibration
from schemas.errors import InvalidRequestError, SetupError
from schemas.wire import explain, parse_json

BINS = 10
# With few examples that are all right, the best fit would be total certainty.
_TEMPERATURES = (0.05, 100.0)


@dataclass(frozen=True)
class Outcome:
    logits: Sequence[float]
    label: int

    def scaled(self, temperature: float) -> Outcome:
        return Outcome([logit / temperature for logit in self.logits], self.label)


@dataclass(frozen=True)
class Bin:
    confidence: float
    accuracy: float
    count: int


@dataclass(frozen=True)
class Quality:
    accuracy: float
    log_loss: float
    bins: Sequence[Bin]
    """Answers, grouped by the probability of their likeliest option. Empty bins are left out."""

    @property
    def calibration_error(self) -> float:
        gaps = [abs(each.confidence - each.accuracy) for each in self.bins]
        return fmean(gaps, [each.count for each in self.bins])


def measure(outcomes: Sequence[Outcome]) -> Quality:
    groups: list[list[tuple[float, float]]] = [[] for _ in range(BINS)]
    losses = []
    for outcome in outcomes:
        shares = softmax(outcome.logits)
        top = max(shares)
        # A tie is worth what a random pick among the tied would be.
        credit = (shares[outcome.label] == top) / shares.count(top)
        groups[min(int(top * BINS), BINS - 1)].append((top, credit))
        losses.append(max(outcome.logits) - outcome.logits[outcome.label] - math.log(top))
    bins = [
        Bin(fmean(top for top, _ in group), fmean(credit for _, credit in group), len(group))
        for group in groups
        if group
    ]
    accuracy = fmean([each.accuracy for each in bins], [each.count for each in bins])
    return Quality(accuracy, fmean(losses), bins)


def fit_temperature(outcomes: Sequence[Outcome]) -> float:
    """The one with the least log loss, which is convex in its inverse: bisect on the slope."""
    low, high = _TEMPERATURES
    while high / low > 1.001:
        middle = math.sqrt(low * high)
        scaled = (outcome.scaled(middle) for outcome in outcomes)
        slope = sum(
            fmean(each.logits, softmax(each.logits)) - each.logits[each.label] for each in scaled
        )
        low, high = (middle, high) if slope >= 0 else (low, middle)
    return float(f"{high:.3g}")


def read_calibration(path: str) -> Calibration:
    try:
        fields = parse_json(Path(path).expanduser().read_bytes(), "it")
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > 1:
            raise SetupError(f"{path}: format_version {version} needs a later logitgate")
        return Calibration.model_validate(fields)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from error
    except InvalidRequestError as error:
        raise SetupError(f"{path}: {error}") from error
    except ValidationError as error:
        field, reason = explain(error.errors())
        raise SetupError(
            f"{path}: not a calibration file: {field or 'its content'}: {reason}"
        ) from error
