"""The file that `logitgate calibrate` writes, and the examples that it reads."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool, StrictFloat, StrictInt, StrictStr, field_validator

from schemas.decisions import QuestionKind, ReadoutName
from schemas.systemone import SystemOneRequest
from schemas.wire import Wire

Temperatures = dict[QuestionKind, Annotated[float, Field(ge=1e-3, le=1e3)]]


class Fit(Wire):
    after_thinking: StrictBool
    """Whether the examples thought. A thought puts the logits on quite another scale."""
    readouts: dict[ReadoutName, Temperatures]


class Calibration(Wire):
    format_version: Literal[1]
    model: str
    """For people to read. It is the fingerprint that must match."""
    fingerprint: str
    readout: ReadoutName
    """The one that did best, which becomes the model's default."""
    temperatures: Fit


class Example(SystemOneRequest):
    labels: dict[str, StrictBool | StrictInt | StrictFloat | StrictStr] = Field(min_length=1)
    """By question: an option's name, a level's number, or true or false."""

    @field_validator("labels", mode="before")
    @classmethod
    def _as_tables_export_them(cls, labels: Any) -> Any:
        """A column with gaps has null for each, and turns its whole numbers into floats."""
        if not isinstance(labels, dict):
            return labels
        return {
            key: int(label) if isinstance(label, float) and label.is_integer() else label
            for key, label in labels.items()
            if label is not None
        }
