"""The chat model: langchain-openai's, with logitgate's fields going out and coming back."""

from collections.abc import Mapping
from contextvars import Context
from typing import Any, Literal, Self

import openai
from langchain_core.language_models import LangSmithParams, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_openai.chat_models.base import BaseChatOpenAI
from pydantic import BaseModel, Field, field_validator, model_validator

from langchain_logitgate._connection import (
    KEY_VARIABLE,
    resolve_key,
    resolve_url,
    without_openai_account,
)

# Under the name "openai", LangChain would leave `reasoning_content` out of `content_blocks`.
_PROVIDER = "logitgate"
_EXTENSIONS = ("reasoning_budget", "guided_choice", "choice_logprobs")
_REASONING = "reasoning_content"
# A reply is a thought, then text, then tool calls.
_BLOCKS_BEFORE_CALLS = 2


class ChatLogitgate(BaseChatOpenAI):
    """A chat model on a logitgate server. It takes `ChatOpenAI`'s arguments, and three more.

    Each of the three can also be given to a call or to `bind`, where None switches it off.

    Example:
        ```python
        model = ChatLogitgate(base_url="http://127.0.0.1:8000", reasoning_budget=200)
        reply = model.invoke("Is 391 a prime?", guided_choice=["Yes", "No"], choice_logprobs=True)
        reply.content_blocks, reply.response_metadata["choice_logprobs"]
        ```
    """

    reasoning_budget: int | None = Field(default=None, ge=-1)
    """Tokens of thought before the answer: 0 is none, and -1 is no cap."""
    guided_choice: list[str] | None = None
    """The answer is exactly one of these."""
    choice_logprobs: bool | None = None
    """Put each option's probability in `response_metadata["choice_logprobs"]`."""

    model_name: str = Field(default="", alias="model")
    """May be left out if the server has one language model."""
    max_tokens: int | None = Field(default=None, alias="max_completion_tokens")
    stream_usage: bool | None = True
    require_finish_signal: bool | None = True
    """A stream that is cut short raises, so that it can't pass for a whole reply."""
    openai_proxy: str | None = None
    """Not read from `OPENAI_PROXY`."""

    # The server has no Responses API, which langchain-openai picks for some names and arguments.
    use_responses_api: Literal[False] = False
    use_previous_response_id: Literal[False] = False

    @field_validator("model_name", mode="before")
    @classmethod
    def _allow_no_model(cls, name: Any) -> Any:
        return "" if name is None else name

    @model_validator(mode="before")
    @classmethod
    def validate_temperature(cls, values: dict[str, Any]) -> Any:
        """Replaces a check that drops the temperature of a model served under an OpenAI name."""
        return values

    @model_validator(mode="after")
    def validate_environment(self) -> Self:
        """Has langchain-openai build the clients, with nothing that was meant for OpenAI."""
        self.openai_api_base = resolve_url(self.openai_api_base)
        if not callable(self.openai_api_key):
            self.openai_api_key = resolve_key(self.openai_api_key)
        # An empty context, or a `langsmith_gateway()` block would reroute the clients to OpenAI.
        Context().run(super().validate_environment)  # type: ignore[arg-type]
        self.openai_organization = None
        for client in filter(None, (self.root_client, self.root_async_client)):
            without_openai_account(client, self.default_headers)
        return self

    @classmethod
    def is_lc_serializable(cls) -> bool:
        return True

    @property
    def lc_secrets(self) -> dict[str, str]:
        return {"openai_api_key": KEY_VARIABLE}

    def with_structured_output(
        self,
        schema: dict[str, Any] | type | None = None,
        *,
        method: Literal["function_calling", "json_mode", "json_schema"] = "json_schema",
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, dict[str, Any] | BaseModel]:
        """As `ChatOpenAI`'s. Only `function_calling` also shows the schema to the model."""
        return super().with_structured_output(schema, method=method, **kwargs)

    @property
    def _llm_type(self) -> str:
        return "logitgate-chat"

    def _resolve_model_profile(self) -> None:
        """OpenAI's profiles don't describe a model that is served under one of its names."""

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        return super()._get_ls_params(stop=stop, **kwargs) | {"ls_provider": _PROVIDER}

    @property
    def _default_params(self) -> dict[str, Any]:
        given = {name: value for name in _EXTENSIONS if (value := getattr(self, name)) is not None}
        return super()._default_params | {"extra_body": {**(self.extra_body or {}), **given}}

    def _get_request_payload(
        self, input_: LanguageModelInput, *, stop: list[str] | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        extra_body = self._default_params["extra_body"] | dict(kwargs.pop("extra_body", None) or {})
        extra_body |= {name: kwargs.pop(name) for name in _EXTENSIONS if name in kwargs}
        messages = self._convert_input(input_).to_messages()
        payload = super()._get_request_payload(messages, stop=stop, extra_body=extra_body, **kwargs)
        if payload["stream"] and (payload.get("n") or 1) > 1:
            raise ValueError("`n` must be 1 in a stream, where LangChain would mix the replies")
        for message, sent in zip(messages, payload["messages"], strict=True):
            if thought := _thought(message):
                sent[_REASONING] = thought
        return payload | {"model": payload["model"] or None}

    def _create_chat_result(
        self,
        response: dict[str, Any] | openai.BaseModel,
        generation_info: dict[str, Any] | None = None,
    ) -> ChatResult:
        result = super()._create_chat_result(response, generation_info)
        result.llm_output = (result.llm_output or {}) | {"model_provider": _PROVIDER}
        for generation, choice in zip(result.generations, dict(response)["choices"], strict=True):
            fields = dict(choice)
            _add_extensions(generation, fields, dict(fields["message"]))
        return result

    def _convert_chunk_to_generation_chunk(
        self,
        chunk: dict[str, Any],
        default_chunk_class: type,
        base_generation_info: dict[str, Any] | None,
    ) -> ChatGenerationChunk | None:
        generation = super()._convert_chunk_to_generation_chunk(
            chunk, default_chunk_class, base_generation_info
        )
        # With a `response_format`, the SDK's stream helper wraps each chunk in an event.
        choices = chunk.get("chunk", chunk).get("choices")
        if generation is None or not choices:
            return generation
        _add_extensions(generation, choices[0], choices[0]["delta"])
        if self.output_version == "v1" and isinstance(generation.message, AIMessageChunk):
            # LangChain adds up blocks of one index, and counts calls apart from the other blocks.
            for call in generation.message.tool_call_chunks:
                call["index"] = (call["index"] or 0) + _BLOCKS_BEFORE_CALLS
        return generation

    def _get_generation_chunk_from_completion(
        self, completion: openai.BaseModel
    ) -> ChatGenerationChunk:
        """The last chunk of a structured stream, whose earlier chunks have carried the thought."""
        generation = super()._get_generation_chunk_from_completion(completion)
        generation.message.additional_kwargs.pop(_REASONING, None)
        return generation


def _add_extensions(
    generation: ChatGeneration, choice: Mapping[str, Any], said: Mapping[str, Any]
) -> None:
    """`said` is a whole reply's message, or a chunk's delta."""
    message = generation.message
    message.response_metadata["model_provider"] = _PROVIDER
    if thought := said.get(_REASONING):
        message.additional_kwargs[_REASONING] = thought
    if scores := choice.get("choice_logprobs"):
        message.response_metadata["choice_logprobs"] = scores


def _thought(message: BaseMessage) -> str:
    if not isinstance(message, AIMessage):
        return ""
    blocks = message.content_blocks
    return "".join(block.get("reasoning", "") for block in blocks if block["type"] == "reasoning")
