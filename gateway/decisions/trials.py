"""Labelled examples, and what each readout makes of them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gateway.decisions import systemone
from gateway.decisions.calibration import Outcome, Quality, fit_temperature, measure
from gateway.decisions.questions import Inquiry
from schemas.calibration import Example, Temperatures
from schemas.decisions import QuestionKind, ReadoutName
from schemas.errors import InvalidRequestError, SetupError
from schemas.systemone import SystemOneQuestion
from schemas.wire import as_text, suggestion

MIN_STATES = 10
# Fewer labels of a type than this would fit noise, so that type keeps its temperature.
MIN_LABELS = 5


@dataclass(frozen=True)
class Labelled:
    inquiry: Inquiry
    labels: Sequence[int]
    """The right option of each question."""

    @classmethod
    def read(cls, row: Any) -> Labelled:
        example = Example.model_validate(row)
        if example.readout != "auto":
            raise InvalidRequestError("`readout` can't be set in an example: use --readout.")
        if unknown := example.labels.keys() - example.questions.keys():
            raise InvalidRequestError(f"`labels.{min(unknown)}` is not among the questions.")
        inquiry = systemone.read_request(example)
        asked = dict(zip(example.questions, inquiry.questions, strict=True))
        labels = [
            _index(key, example.questions[key], label) for key, label in example.labels.items()
        ]
        return cls(replace(inquiry, questions=[asked[key] for key in example.labels]), labels)

    @property
    def state(self) -> int:
        """Equal for examples about the same state."""
        pictures = (picture.base64 for picture in self.inquiry.pictures)
        return hash((as_text(self.inquiry.state), *pictures))


def _index(key: str, question: SystemOneQuestion, label: bool | float | str) -> int:
    names = {
        "choice": list(question.criteria),
        "score": [str(level) for level in range(len(question.criteria))],
        "noul": ["false", "true"],
    }[question.type]
    if (name := as_text(label)) not in names:
        hint = suggestion(name, names) or f": {', '.join(names)[:200]}."
        raise InvalidRequestError(f"`labels.{key}` is {name!r}, which is none of its options{hint}")
    return names.index(name)


def hold_out(states: Sequence[int], share: float) -> list[bool]:
    """Which examples to keep from the fit. Those about one state stay on one side."""
    distinct = list(dict.fromkeys(states))
    if len(distinct) < MIN_STATES:
        raise SetupError(
            f"Calibration needs at least {MIN_STATES} different states, not {len(distinct)}."
        )
    count = min(max(1, round(share * len(distinct))), len(distinct) - 1)
    held = set(random.Random(0).sample(distinct, count))
    return [state in held for state in states]


Outcomes = Sequence[tuple[QuestionKind, Outcome]]


@dataclass(frozen=True)
class Trial:
    readout: ReadoutName
    fitted_on: Outcomes
    held_out: Outcomes

    @cached_property
    def temperatures(self) -> Temperatures:
        kinds = sorted({kind for kind, _ in self.fitted_on})
        groups = {kind: [each for its, each in self.fitted_on if its == kind] for kind in kinds}
        return {
            kind: fit_temperature(own) for kind, own in groups.items() if len(own) >= MIN_LABELS
        }

    @property
    def fitted_loss(self) -> float:
        """What readouts are compared by. The held-out examples take no part in the choice."""
        return measure(self._calibrated(self.fitted_on)).log_loss

    def before_and_after(self, kind: QuestionKind | None = None) -> tuple[Quality, Quality]:
        outcomes = [pair for pair in self.held_out if kind in (None, pair[0])]
        return measure([each for _, each in outcomes]), measure(self._calibrated(outcomes))

    def _calibrated(self, outcomes: Outcomes) -> list[Outcome]:
        return [each.scaled(self.temperatures.get(kind, 1)) for kind, each in outcomes]
