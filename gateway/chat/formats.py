"""Deltas in OpenAI's two reply shapes."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from backends.vocabulary import Vocabulary
from gateway.chat.reader import PlacedToken
from gateway.chat.turn import Delta
from schemas.chat import AssistantMessage, ChatChoice, TokenLogprob, TopLogprob
from schemas.completions import CompletionChoice, CompletionLogprobs
from schemas.generation import LOWEST_LOGPROB, ReplyChoice, Usage


class ReplyFormat(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model_name: str, vocabulary: Vocabulary, with_logprobs: bool) -> None:
        self._vocabulary = vocabulary
        self._with_logprobs = with_logprobs
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }

    def whole(self, answers: Sequence[Delta], usage: Usage) -> Mapping[str, Any]:
        choices = [self._choice(answer, whole=True) for answer in answers]
        return {**self._header, "object": self.whole_object, "choices": choices, "usage": usage}

    def chunk(self, choice: ReplyChoice | None, usage: Usage | None = None) -> Mapping[str, Any]:
        body = {**self._header, "object": self.chunk_object, "choices": [choice] if choice else []}
        return body if usage is None else {**body, "usage": usage}

    def openers(self, count: int) -> list[ReplyChoice]:
        """What a stream sends before any text."""
        return []

    def piece(self, delta: Delta) -> ReplyChoice:
        return self._choice(delta, whole=False)

    @abstractmethod
    def _choice(self, delta: Delta, *, whole: bool) -> ReplyChoice: ...

    def _reports_logprobs(self, delta: Delta, whole: bool) -> bool:
        return self._with_logprobs and (whole or bool(delta.tokens or delta.relayed_logprobs))


class ChatFormat(ReplyFormat):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def openers(self, count: int) -> list[ReplyChoice]:
        choices = [self._choice(Delta(index), whole=False) for index in range(count)]
        for choice in choices:
            choice["delta"] = {"role": "assistant", "content": ""}
        return [*choices]

    def _choice(self, delta: Delta, *, whole: bool) -> ChatChoice:
        choice: ChatChoice = {
            "index": delta.index,
            "finish_reason": delta.finish_reason,
            "logprobs": None,
        }
        message: AssistantMessage = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            message["reasoning_content"] = message["reasoning"] = delta.reasoning
        if delta.refusal:
            message["refusal"] = delta.refusal
        if delta.calls:
            message["tool_calls"] = [call.copy() for call in delta.calls]
        if whole:
            for call in message.get("tool_calls", ()):
                del call["index"]
            choice["message"] = {
                "role": "assistant",
                "content": None if delta.calls or delta.refusal else "",
                **message,
            }
        else:
            choice["delta"] = message
        if self._reports_logprobs(delta, whole):
            choice["logprobs"] = {
                "content": [*map(self._entry, delta.tokens), *delta.relayed_logprobs]
            }
        return _with_choice_logprobs(choice, delta)

    def _entry(self, placed: PlacedToken) -> TokenLogprob:
        token = placed.token
        top = [self._candidate(*alternative) for alternative in token.alternatives]
        return {**self._candidate(token.id, token.logprob), "top_logprobs": top}

    def _candidate(self, token: int, logprob: float | None) -> TopLogprob:
        return {
            "token": self._vocabulary.decode([token]),
            "bytes": list(self._vocabulary.spellings[token]),
            "logprob": _finite(logprob),
        }


class CompletionFormat(ReplyFormat):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _choice(self, delta: Delta, *, whole: bool) -> CompletionChoice:
        choice: CompletionChoice = {
            "index": delta.index,
            "text": delta.text,
            "finish_reason": delta.finish_reason,
            "logprobs": self._table(delta.tokens) if self._reports_logprobs(delta, whole) else None,
        }
        return _with_choice_logprobs(choice, delta)

    def _table(self, placed: Sequence[PlacedToken]) -> CompletionLogprobs:
        tokens = [each.token for each in placed]
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            # As in OpenAI's replies, the chosen token is listed even if it isn't among the top.
            "top_logprobs": [
                {
                    self._name(candidate): _finite(logprob)
                    for candidate, logprob in (*token.alternatives, (token.id, token.logprob))
                }
                for token in tokens
            ],
            "text_offset": [each.offset for each in placed],
        }

    def _name(self, token: int) -> str:
        """Names are keys here, so parts of characters mustn't all become the same one."""
        spelling = self._vocabulary.spellings[token]
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _with_choice_logprobs[ChoiceT: ReplyChoice](choice: ChoiceT, delta: Delta) -> ChoiceT:
    if delta.choice_logprobs is not None:
        choice["choice_logprobs"] = delta.choice_logprobs
    return choice


def _finite(logprob: float | None) -> float:
    return LOWEST_LOGPROB if logprob is None else max(logprob, LOWEST_LOGPROB)
