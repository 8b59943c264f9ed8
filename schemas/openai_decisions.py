"""POST /v1/decisions."""

from typing import Annotated, Any, Literal, NotRequired, Self, TypedDict

from pydantic import Field, StrictBool, StrictStr, model_validator

from schemas.chat import MAX_MESSAGES, ImageDetail
from schemas.decisions import (
    MAX_OPTIONS,
    MAX_QUESTIONS,
    DecisionOptions,
    ReadoutName,
    Reasoned,
)
from schemas.errors import require_at_most
from schemas.wire import Tagged, Wire, at_most, field_error

MAX_PARTS = 10_000

_OPTIONS = at_most(MAX_OPTIONS, "options in a question")


class InputPart(Tagged):
    harmless = frozenset({"annotations", "logprobs", "prompt_cache_breakpoint"})
    shapes = {
        "input_text": ("text",),
        "output_text": ("text",),
        "refusal": ("refusal",),
        "input_json": ("data",),
        "input_image": ("image_url", "detail?"),
    }

    type: Literal["input_text", "output_text", "refusal", "input_json", "input_image"]
    text: str = ""
    refusal: str = ""
    data: dict[str, Any] | list[Any] = {}
    image_url: str = ""
    detail: ImageDetail = "auto"


Parts = list[InputPart] | str


class InputItem(Tagged):
    harmless = frozenset({"id", "phase", "status"})
    shapes = {
        "message": ("role", "content"),
        "function_call": ("call_id", "name", "arguments", "namespace?"),
        "custom_tool_call": ("call_id", "name", "input", "namespace?"),
        "function_call_output": ("call_id", "output"),
        "custom_tool_call_output": ("call_id", "output"),
    }

    type: Literal[
        "message",
        "function_call",
        "custom_tool_call",
        "function_call_output",
        "custom_tool_call_output",
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Parts = ""
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str = ""
    input: str = ""
    output: Parts = ""


class ChoiceOption(Wire):
    value: StrictBool | StrictStr
    description: str | None = None


class ScoreLevel(Wire):
    label: str
    description: str | None = None


class DecisionQuestion(Tagged):
    shapes = {"predicate": (), "choice": ("choices",), "score": ("levels",)}

    type: Literal["predicate", "choice", "score"]
    instructions: Parts
    name: str | None = None
    choices: Annotated[list[ChoiceOption], Field(min_length=1), _OPTIONS] = []
    levels: Annotated[list[ScoreLevel], Field(min_length=1), _OPTIONS] = []

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if len({choice.value for choice in self.choices}) < len(self.choices):
            raise field_error("choices", "two of them have the same value")
        if self.type == "predicate" and not self.instructions:
            raise field_error("instructions", "a predicate needs them")
        return self


class DecisionRequest(DecisionOptions):
    harmless = frozenset({"prompt_cache_options", "safety_identifier"})

    input: Annotated[list[InputItem], Field(max_length=MAX_MESSAGES)] | str
    questions: Annotated[
        list[DecisionQuestion], Field(min_length=1), at_most(MAX_QUESTIONS, "questions")
    ]
    prompt_cache_key: str = Field("", max_length=1024)
    """Partitions the cache, as `cache_salt` does."""

    @model_validator(mode="before")
    @classmethod
    def _count_parts(cls, data: Any) -> Any:
        """Before any is validated, which is what takes the time."""
        holders = _items([data], "input", "questions")
        in_input = len(_items(holders, "content", "output"))
        total = in_input + len(_items(holders, "instructions"))
        param = "input" if 2 * in_input > total else "questions"
        require_at_most(MAX_PARTS, total, "parts in the input and the instructions", param)
        return data


def _items(objects: list[Any], *fields: str) -> list[Any]:
    """The items of those fields that are lists, in JSON that is not yet checked."""
    values = (each.get(field) for each in objects if isinstance(each, dict) for field in fields)
    return [item for value in values if isinstance(value, list) for item in value]


class OptionProbability(TypedDict):
    value: str | bool | int
    label: NotRequired[str]
    probability: float


class DecisionAnswer(Reasoned):
    type: Literal["predicate", "choice", "score"]
    name: str | None
    probability: NotRequired[float]
    choice: NotRequired[str | bool]
    score: NotRequired[float]
    confidence: NotRequired[float]
    probabilities: NotRequired[list[OptionProbability]]


class InputDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class OutputDetails(TypedDict):
    reasoning_tokens: int


class DecisionUsage(TypedDict):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputDetails
    output_tokens_details: OutputDetails


class DecisionReply(TypedDict):
    model: str
    readout: ReadoutName
    answers: list[DecisionAnswer]
    usage: DecisionUsage
