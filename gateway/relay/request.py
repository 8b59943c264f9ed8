"""Our requests in OpenAI's own terms. Such servers ignore other fields, so those are refused."""

from collections.abc import Mapping
from typing import Any

from gateway.images import Picture, check_count
from schemas.chat import ChatRequest, Message
from schemas.embeddings import EmbeddingRequest
from schemas.errors import InvalidRequestError
from schemas.wire import Wire, as_text

CHOICE_KEY = "choice"
# What the object around a choice may take.
_WRAPPER_TOKENS = 24

_PASSED = (
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "n"),
    *("logprobs", "top_logprobs", "reasoning_effort"),
)
# These are read here, or by the route.
_HANDLED = (
    *("model", "messages", "stream", "stream_options", "stop", "tools", "tool_choice"),
    *("parallel_tool_calls", "max_tokens", "max_completion_tokens", "n_predict"),
    *("guided_choice", "guided_json", "json_schema", "response_format", "structured_outputs"),
)
# Beside each field's default, the values that ask for nothing.
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    "top_k": (0, -1),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "reasoning_budget": (-1,),
    "add_generation_prompt": (True,),
    "grammar": ("",),
}


def chat_body(request: ChatRequest) -> dict[str, Any]:
    constraint = request.constraint
    if constraint and constraint.kind in ("regex", "grammar"):
        raise _unenforceable(constraint.param)
    _refuse_others(request, (*_PASSED, *_HANDLED))
    images = [part for each in request.messages for part in each.parts if part.image_url]
    check_count(images, "messages")
    body = {name: getattr(request, name) for name in request.model_fields_set & set(_PASSED)}
    body["messages"] = [_message(each, at) for at, each in enumerate(request.messages)]
    body["max_tokens"], body["stop"] = request.token_limit, request.stop or None
    if request.choices:
        if request.logprobs:
            raise _unenforceable("logprobs", "for a choice that it wraps in JSON")
        # No stop string occurs in an option, but one may in the wrapper.
        body["stop"] = None
        body["max_tokens"] = request.token_limit and request.token_limit + _WRAPPER_TOKENS
    if constraint:
        body["response_format"] = _response_format(request)
    if functions := request.callable_functions:
        # A named tool is the only one sent, for servers that ignore `tool_choice`.
        body["tools"] = [
            {"type": "function", "function": each.model_dump() | _strictness(each.strict)}
            for each in functions
        ]
        body |= request.model_dump(
            include={"tool_choice", "parallel_tool_calls"}, exclude_defaults=True
        )
    if request.stream:
        body["stream_options"] = {"include_usage": True}
    return {name: value for name, value in body.items() if value is not None}


def embedding_body(request: EmbeddingRequest) -> dict[str, Any]:
    _refuse_others(request, ("model", "input", "encoding_format", "dimensions"))
    body: dict[str, Any] = {"input": request.input, "encoding_format": "base64"}
    return body | ({"dimensions": request.dimensions} if request.dimensions else {})


def _refuse_others(request: Wire, known: tuple[str, ...]) -> None:
    """So a field that is added later is refused here until someone passes it on."""
    for name in sorted(request.model_fields_set.difference(known)):
        neutral = (type(request).model_fields[name].default, *_NEUTRAL.get(name, ()))
        if getattr(request, name) not in neutral:
            raise _unenforceable(name)


def _unenforceable(param: str, when: str = "there") -> InvalidRequestError:
    return InvalidRequestError(
        f"`{param}`: this model is relayed to a server that takes only OpenAI's own requests, "
        f"and it can't be enforced {when}. It can on vLLM, SGLang, llama.cpp or the local engine.",
        param=param,
    )


def _response_format(request: ChatRequest) -> dict[str, Any]:
    shape, constraint = request.response_format, request.constraint
    assert constraint is not None
    if shape and shape.type == "json_object" and not shape.schemas:
        return {"type": "json_object"}
    named = shape and shape.json_schema
    fields = {"name": "reply", "schema": constraint.source}
    if request.choices:
        options = {"type": "string", "enum": list(dict.fromkeys(request.choices))}
        fields["strict"] = True
        fields["schema"] = {
            "type": "object",
            "properties": {CHOICE_KEY: options},
            "required": [CHOICE_KEY],
            "additionalProperties": False,
        }
    elif named:
        fields |= named.model_dump(exclude={"definition"}, exclude_unset=True)
    return {"type": "json_schema", "json_schema": fields}


def _strictness(strict: bool | None) -> dict[str, bool]:
    return {} if strict is None else {"strict": strict}


def _message(message: Message, at: int) -> dict[str, Any]:
    for place, part in enumerate(message.parts):
        if part.image_url:  # The upstream must fetch nothing for a client either.
            Picture.from_url(part.image_url.url, f"messages[{at}].content[{place}]")
    written = message.model_dump(exclude_unset=True, exclude={"tool_calls"})
    if message.tool_calls:
        written["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.function.name,
                    "arguments": as_text(call.function.arguments or {}),
                },
            }
            for call in message.tool_calls
        ]
    return written
