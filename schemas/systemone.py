"""POST /v1/systemone."""

from typing import Annotated, Any, Literal, NotRequired, Self, TypedDict

from pydantic import Field, model_validator

from schemas.decisions import (
    MAX_OPTIONS,
    MAX_QUESTIONS,
    DecisionOptions,
    QuestionKind,
    ReadoutName,
    Reasoned,
)
from schemas.images import MAX_IMAGES
from schemas.wire import Wire, at_most, field_error

Content = str | dict[str, Any] | list[Any]
Placeholder = Annotated[str, Field(min_length=1, max_length=256)]


class SystemOneQuestion(Wire):
    type: QuestionKind
    instructions: Content | None = None
    criteria: Annotated[
        dict[str, Any] | list[Any], at_most(MAX_OPTIONS, "options in a question")
    ] = {}
    """choice: names and their descriptions. score: levels, lowest first. noul: `true`, `false`."""

    @model_validator(mode="after")
    def _check_criteria(self) -> Self:
        criteria = self.criteria
        if self.type == "score":
            if not criteria or isinstance(criteria, dict) or None in criteria:
                raise field_error("criteria", "a score needs a list that describes each level")
        elif self.type == "choice":
            if not criteria or isinstance(criteria, list):
                raise field_error("criteria", "a choice needs an object of names and descriptions")
        elif isinstance(criteria, list) or criteria.keys() - {"true", "false"}:
            raise field_error("criteria", "a noul's can only describe `true` and `false`")
        elif not self.instructions and not any(criteria.values()):
            raise field_error("instructions", "a noul needs them, or criteria")
        return self


class Asset(Wire):
    # The format is told from the bytes.
    harmless = frozenset({"format"})

    type: Literal["image"] = "image"
    data_base64: str


class SystemOneRequest(DecisionOptions):
    state: Content
    questions: Annotated[
        dict[str, SystemOneQuestion], Field(min_length=1), at_most(MAX_QUESTIONS, "questions")
    ]
    images: list[str] = []
    """Data URLs."""
    assets: Annotated[dict[Placeholder, Asset], at_most(MAX_IMAGES, "images", "assets")] = {}
    """Images, by the placeholder that stands for each in the state or in instructions."""


class SystemOneAnswer(Reasoned):
    type: QuestionKind
    noul: NotRequired[float]
    choice: NotRequired[str]
    score: NotRequired[float]
    confidence: NotRequired[float]
    legend: NotRequired[dict[str, Any]]
    probabilities: NotRequired[dict[str, float]]


class SystemOneUsage(TypedDict):
    input_tokens: int
    output_tokens: int


class SystemOneReply(TypedDict):
    model: str
    readout: ReadoutName
    answers: dict[str, SystemOneAnswer]
    usage: SystemOneUsage
