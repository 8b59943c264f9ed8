"""POST /v1/completions."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypedDict

from pydantic import Field, field_validator, model_validator

from schemas.generation import (
    MAX_REPLIES,
    MAX_TOP_LOGPROBS,
    Envelope,
    GenerationRequest,
    ReplyChoice,
    TokenId,
)
from schemas.wire import Unsupported, field_error

Prompt = str | list[TokenId]


class CompletionRequest(GenerationRequest):
    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        **GenerationRequest.unsupported,
        "suffix": Unsupported(("",)),
    }

    prompt: list[Prompt] = Field(min_length=1, max_length=MAX_REPLIES)
    """Text or token ids, or a list of either."""
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    """Start each reply with its prompt."""
    add_special_tokens: bool = True
    """False leaves out the start token that some tokenizers add."""

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @field_validator("prompt", mode="before", json_schema_input_type=Prompt | list[Prompt])
    @classmethod
    def _one_prompt_is_a_list(cls, value: Any) -> Any:
        is_batch = isinstance(value, list) and not (value and isinstance(value[0], int))
        return value if is_batch else [value]

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_unset(cls, value: Any) -> Any:
        return None if value is False else value

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if len(self.prompt) * self.n > MAX_REPLIES:
            raise field_error("n", f"`n` times the number of prompts may be at most {MAX_REPLIES}")
        if self.echo and self.logprobs is not None:
            reason = "can't go with `logprobs`; `choice_logprobs` scores given text"
            raise field_error("echo", reason)
        if self.echo and self.constraint:
            raise field_error("echo", f"can't go with `{self.constraint.param}`")
        return self


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class CompletionChoice(ReplyChoice):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(Envelope):
    choices: list[CompletionChoice]
