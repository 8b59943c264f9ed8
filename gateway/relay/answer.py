"""One of an upstream's choices, piece by piece. What breaks the request is a 502, never a reply."""

import json
import uuid
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

from gateway.chat.turn import Delta
from gateway.constraints.compiler import ConstraintCompiler
from gateway.constraints.validation import violation
from gateway.relay.request import CHOICE_KEY
from schemas.chat import ChatRequest, TokenLogprob
from schemas.constraints import Constraint
from schemas.errors import NotHonouredError, UpstreamError
from schemas.generation import FinishReason
from schemas.tools import ToolCall

_CUT: Mapping[str, FinishReason] = {
    **dict.fromkeys(("length", "model_length", "max_tokens"), "length"),
    "content_filter": "content_filter",
}
_WHOLE = ("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence")


class RelayedAnswer:
    def __init__(self, index: int, request: ChatRequest, checks: ConstraintCompiler) -> None:
        self.has_ended = False
        self._index = index
        self._request = request
        self._checks = checks
        self._text: list[str] = []
        self._refusal = ""
        self._has_logprobs = False
        self._calls: dict[object, ToolCall] = {}

    async def read(self, choice: Mapping[str, Any]) -> list[Delta]:
        """Takes a chunk's choice or a whole reply's. Calls and a choice wait until they pass."""
        if self.has_ended:
            return []
        request = self._request
        message = choice.get("delta") or choice.get("message") or {}
        self._text.append(text := message.get("content") or "")
        self._refusal += message.get("refusal") or ""
        for call in message.get("tool_calls") or ():
            self._add_call(call)
        logprobs: list[TokenLogprob] = (choice.get("logprobs") or {}).get("content") or []
        self._has_logprobs |= bool(logprobs)
        piece = Delta(
            self._index,
            text="" if request.choices or request.requires_call else text,
            reasoning=message.get("reasoning_content") or message.get("reasoning") or "",
            relayed_logprobs=logprobs,
        )
        pieces = [piece] if piece.text or piece.reasoning or logprobs else []
        if request.top_logprobs and not all(each.get("top_logprobs") for each in logprobs):
            raise NotHonouredError("top_logprobs", "it sent none")
        if piece.reasoning and request.reasoning_effort == "none":
            raise NotHonouredError("reasoning_effort", "it thought")
        if reason := choice.get("finish_reason") or (
            "delta" not in choice and "message" in choice and "stop"
        ):
            self.has_ended = True
            pieces += await self._end(reason)
        return pieces

    def _add_call(self, piece: Mapping[str, Any]) -> None:
        """Some servers number every call 0, or not at all, and tell them apart by id."""
        function, place = piece.get("function") or {}, piece.get("index", len(self._calls))
        call = self._calls.get(place)
        if call is None or (piece.get("id") or call["id"]) != call["id"]:
            if call is not None:
                self._calls = {
                    object() if key == place else key: each for key, each in self._calls.items()
                }
            call = self._calls[place] = ToolCall(
                index=len(self._calls),
                id=piece.get("id") or f"call_{uuid.uuid4().hex[:24]}",
                type="function",
                function={"name": "", "arguments": ""},
            )
        call["function"]["name"] = function.get("name") or call["function"]["name"]
        call["function"]["arguments"] += function.get("arguments") or ""

    async def _end(self, reason: str) -> list[Delta]:
        request, text, index = self._request, "".join(self._text), self._index
        if reason not in (*_WHOLE, *_CUT):
            raise UpstreamError(f"The upstream ended the reply with `{reason[:32]}`.")
        if not request.choices and any(stop in text for stop in request.stop):
            raise NotHonouredError("stop", "it wrote on")
        # Text that was cut, or that stands beside a call, has reached the client too.
        if request.constraint and not request.choices and text.strip():
            if reason in _CUT:
                _require_json_start(text, request.constraint.param)
            elif self._calls:
                await self._check(text, request.constraint)
        if request.logprobs and text and not self._has_logprobs:
            raise NotHonouredError("logprobs", "it sent none")
        if reason in _CUT:
            return [Delta(index, finish_reason=_CUT[reason])]
        if self._refusal:
            return [Delta(index, refusal=self._refusal, finish_reason="stop")]
        if self._calls:
            calls = [Delta(index, calls=[call]) for call in await self._checked_calls()]
            return [*calls, Delta(index, finish_reason="tool_calls")]
        if request.requires_call:
            raise NotHonouredError("tool_choice", "it called no tool")
        if (constraint := request.constraint) is None:
            return [Delta(index, finish_reason="stop")]
        if request.choices:
            return [Delta(index, self._choice(text, constraint.param), finish_reason="stop")]
        await self._check(text, constraint)
        return [Delta(index, finish_reason="stop")]

    async def _check(self, text: str, constraint: Constraint) -> None:
        if fault := await self._checks.run(violation, constraint.source, text):
            raise NotHonouredError(constraint.param, fault)

    def _choice(self, text: str, param: str) -> str:
        try:
            pick = json.loads(text)[CHOICE_KEY]
        except LookupError, TypeError, ValueError, RecursionError:
            pick = text.strip()
        if not isinstance(pick, str) or pick not in self._request.choices:
            raise NotHonouredError(param, "its answer is none of the options")
        return pick

    async def _checked_calls(self) -> list[ToolCall]:
        request, calls = self._request, list(self._calls.values())
        schemas = {function.name: function.parameters for function in request.callable_functions}
        if not request.allows_several_calls:
            del calls[1:]
        for function in (call["function"] for call in calls):
            if (name := function["name"]) not in schemas:
                raise NotHonouredError("tools", f"it called `{name[:64]}`")
            function["arguments"] = function["arguments"] or "{}"
            if fault := await self._checks.run(violation, schemas[name], function["arguments"]):
                raise NotHonouredError("tools", f"in the arguments of `{name}`, {fault}")
        return calls


def _require_json_start(text: str, param: str) -> None:
    try:
        from_json(text, allow_partial="trailing-strings")
    except ValueError as error:
        if not str(error).startswith("EOF"):
            raise NotHonouredError(param, "its text is not the start of any JSON") from None
