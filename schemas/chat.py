"""POST /v1/chat/completions."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NotRequired, Self

from pydantic import Field, field_validator, model_validator
from typing_extensions import TypedDict

from schemas.generation import MAX_TOP_LOGPROBS, Envelope, GenerationRequest, ReplyChoice
from schemas.wire import Unsupported, Wire, field_error, neutral_at

MAX_MESSAGES = 10_000

_REASONING_FIELDS = (
    "reasoning_effort",
    "reasoning_budget",
    "reasoning_budget_tokens",
    "thinking_budget_tokens",
    "thinking_token_budget",
)


class TextPart(Wire):
    harmless = frozenset({"annotations", "cache_control", "id", "index", "prompt_cache_breakpoint"})
    unsupported: ClassVar[Mapping[str, Unsupported]] = dict.fromkeys(
        ("image_url", "input_audio", "file"), Unsupported(nearest="text")
    )

    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _a_string_is_text(cls, data: Any) -> Any:
        return {"type": "text", "text": data} if isinstance(data, str) else data


class Message(Wire):
    # Clients send an earlier reply back whole, with the fields that the SDK added to it.
    harmless = frozenset({"annotations", "parsed", "refusal"})
    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        "audio": Unsupported(),
        "function_call": Unsupported(),
        "tool_call_id": Unsupported(),
        "tool_calls": Unsupported(([],)),
    }
    aliases: ClassVar[Mapping[str, str]] = {"reasoning": "reasoning_content"}

    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart] | str = ""
    name: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise field_error("content", f"a {self.role} message needs it")
        return self


class ChatRequest(GenerationRequest):
    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        **GenerationRequest.unsupported,
        **dict.fromkeys(_REASONING_FIELDS, Unsupported((-1,), "max_tokens")),
        **dict.fromkeys(("tools", "functions"), Unsupported(([],), "guided_choice")),
        **dict.fromkeys(("tool_choice", "function_call"), Unsupported(("none", "auto"))),
        **dict.fromkeys(("audio", "moderation", "web_search_options"), Unsupported()),
        "chat_template": Unsupported(nearest="chat_template_kwargs"),
        **neutral_at(add_special_tokens=False, echo=False, include_reasoning=True),
        "reasoning_format": Unsupported(("auto", "deepseek")),
        "modalities": Unsupported((["text"],)),
        "verbosity": Unsupported(("medium",), "max_tokens"),
    }

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    continue_final_message: bool = False
    """Go on from the last message instead of starting a new turn."""
    add_generation_prompt: bool | None = None
    """By default true, unless the last message is continued."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the model's chat template."""

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def opens_turn(self) -> bool:
        return not self.continue_final_message and self.add_generation_prompt is not False

    @field_validator("chat_template_kwargs")
    @classmethod
    def _null_is_unset(cls, variables: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in variables.items() if value is not None}

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise field_error("top_logprobs", "needs `logprobs: true`")
        if self.continue_final_message and self.add_generation_prompt:
            raise field_error("add_generation_prompt", "can't go with `continue_final_message`")
        return self


class TopLogprob(TypedDict):
    token: str
    bytes: list[int]
    logprob: float


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class AssistantMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str


class ChatChoice(ReplyChoice):
    """A whole reply has `message`; a streamed chunk has `delta`."""

    message: NotRequired[AssistantMessage]
    delta: NotRequired[AssistantMessage]
    logprobs: ChatLogprobs | None


class ChatCompletion(Envelope):
    choices: list[ChatChoice]
