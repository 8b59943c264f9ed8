"""How each family of rerankers gets a margin for a window of a document."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from backends.base import Backend, Branch, LanguageBackend, Pair, PassBackend, SplitPair
from backends.tickets import current_ticket
from gateway.rerank.advice import CUT_QUERY
from gateway.rerank.frames import Frame, Framer, TemplateFramer
from gateway.tasks import in_order
from schemas.errors import ContextLengthError, InvalidRequestError
from schemas.rerank import RerankRequest

# An upstream may serve in order of arrival, so a large request reaches the backend in parts.
_PART_TOKENS = 2048
_PARTS_AT_ONCE = 2


@dataclass(frozen=True)
class Judge:
    """Scores windows for one query."""

    frame: Frame
    length: int
    """The most tokens in a framed window."""
    margins: Callable[[Sequence[Pair]], Awaitable[list[float]]]
    query_tokens: int = 0
    """Those that each window needs apart from its frame."""
    cuts: bool = False
    """Whether the caller chose `length`, and so asked for a longer document to be cut."""


class Family(Protocol):
    @property
    def backend(self) -> Backend: ...

    @property
    def framer(self) -> Framer: ...

    @property
    def takes_instruction(self) -> bool: ...

    def judge(self, query: str, request: RerankRequest) -> Judge:
        """Slow: call it off the event loop."""


@dataclass(frozen=True)
class Classifier:
    backend: PassBackend[Pair, float]
    framer: Framer

    @property
    def takes_instruction(self) -> bool:
        return self.framer.takes_instruction

    def judge(self, query: str, request: RerankRequest) -> Judge:
        _refuse_chunk_size(request)
        frame = self.framer.frame(query, request.instruction)
        return Judge(frame, self.backend.context_length, self.backend.run)


@dataclass(frozen=True)
class Causal:
    """A language model that answers yes or no. The backend computes the frame's start once."""

    backend: LanguageBackend
    framer: Framer
    answers: tuple[int, int]
    """What the backend calls no and yes."""

    @property
    def takes_instruction(self) -> bool:
        return self.framer.takes_instruction

    def judge(self, query: str, request: RerankRequest) -> Judge:
        _refuse_chunk_size(request)
        frame = self.framer.frame(query, request.instruction)
        return Judge(frame, self.backend.context_length, partial(self._margins, request.cache_salt))

    async def _margins(self, scope: str, windows: Sequence[Pair]) -> list[float]:
        answers = [[token] for token in self.answers]
        calls = (
            self.backend.score([Branch(window.ids, answers) for window in part], scope)
            for part in _parts(windows)
        )
        async with aclosing(in_order(calls, _PARTS_AT_ONCE)) as parts:
            scores = [each async for part in parts for each in part]
        current_ticket().cached_tokens += sum(each.cached_tokens for each in scores)
        return [yes - no for (no,), (yes,) in (each.logprobs for each in scores)]


@dataclass(frozen=True)
class Kalm:
    backend: PassBackend[SplitPair, float]
    framer: TemplateFramer
    """The encoder's, which shows only the document."""
    prompter: TemplateFramer
    """The decoder's."""
    query_max_length: int
    document_max_length: int
    chunk_size: int

    @property
    def takes_instruction(self) -> bool:
        return self.prompter.takes_instruction

    def judge(self, query: str, request: RerankRequest) -> Judge:
        (tokens,) = self.framer.tokenizer.encode([query])
        if not request.query_max_length and len(tokens) > self.query_max_length:
            cause = f"the query has {len(tokens)}. Set `query_max_length` to cut it or to read more"
            raise ContextLengthError(cause, self.query_max_length, param="query")
        (prompt,) = self.prompter.encode(query, request.instruction, [""])
        limit = self.backend.context_length
        if len(prompt) > limit:
            cause = f"the query and the instruction need {len(prompt)} tokens. {CUT_QUERY}"
            raise ContextLengthError(cause, limit, param="query")
        chunk_size = request.encoder_chunk_size or self.chunk_size

        async def margins(windows: Sequence[Pair]) -> list[float]:
            scope = request.cache_salt
            return await self.backend.run(
                [SplitPair(prompt, each.ids, chunk_size, scope) for each in windows]
            )

        length = min(request.document_max_length or self.document_max_length, limit)
        return Judge(
            self.framer.frame("", ""),
            length,
            margins,
            len(prompt),
            length == request.document_max_length,
        )


def _refuse_chunk_size(request: RerankRequest) -> None:
    if request.encoder_chunk_size:
        message = "`encoder_chunk_size` is only for KaLM's rerankers."
        raise InvalidRequestError(message, param="encoder_chunk_size")


def _parts(windows: Sequence[Pair]) -> Iterator[Sequence[Pair]]:
    start = tokens = 0
    for end, window in enumerate(windows, 1):
        tokens += len(window.ids)
        if tokens >= _PART_TOKENS or end == len(windows):
            yield windows[start:end]
            start, tokens = end, 0
