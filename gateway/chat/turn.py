"""One reply as it grows. A thought, an answer and tool calls are successive backend calls."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from backends.base import Branch, Chunk
from gateway.chat.plan import Plan
from gateway.chat.reader import PlacedToken, TextReader
from gateway.chat.redraws import Redrawing
from gateway.constraints.guard import GuardedGrammar
from schemas.chat import TokenLogprob
from schemas.errors import BackendError
from schemas.generation import ChoiceLogprob, FinishReason
from schemas.tools import ToolCall


@dataclass(frozen=True, slots=True)
class Delta:
    """A piece of the reply numbered `index`, or all of it."""

    index: int
    text: str = ""
    tokens: Sequence[PlacedToken] = ()
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    finish_reason: FinishReason | None = None
    choice_logprobs: list[ChoiceLogprob] | None = None
    refusal: str = ""
    relayed_logprobs: Sequence[TokenLogprob] = ()
    """These two come only from a relay, which sees no tokens."""


class Turn:
    def __init__(self, index: int, plan: Plan, seed: int, send: Callable[[Delta], None]) -> None:
        self.plan = plan
        self.sampling = replace(plan.generation.sampling, seed=seed)
        self.context = list(plan.generation.prompt)
        self.produced = 0
        """What counts towards `max_tokens`: all but the tokens that we put around a thought."""
        self.reasoning_tokens = 0
        self.cached_tokens: int | None = None
        self._calls = 0
        self._index = index
        self._send = send

    @property
    def room(self) -> int:
        in_context = self.plan.model.backend.context_length - len(self.context)
        return min(self.plan.generation.max_tokens - self.produced, in_context)

    def emit(self, **parts: Any) -> None:
        if any(parts.values()):
            self._send(Delta(self._index, **parts))

    async def generate(self, limit: int | None = None, **changes: Any) -> AsyncGenerator[Chunk]:
        """Goes on from the context. The caller decides which of the tokens to `keep`."""
        first = self.plan.generation
        max_tokens = self.room if limit is None else min(limit, self.room)
        if max_tokens < 1:
            return _nothing()
        generation = replace(
            first,
            prompt=list(self.context),
            replied=len(self.context) - len(first.prompt),
            max_tokens=max_tokens,
            sampling=self.sampling,
            **changes,
        )
        self._calls += 1
        stream = await self.plan.model.backend.generate(generation)
        if isinstance(grammar := generation.grammar, GuardedGrammar):
            return Redrawing(self.plan.model, generation, grammar).stream(stream)
        return stream

    async def score(self, continuations: Sequence[Sequence[int]]) -> Sequence[Sequence[float]]:
        """For each continuation of the context, its tokens' log-probabilities."""
        first = self.plan.generation
        branch = Branch(list(self.context), continuations, first.images)
        self._calls += 1
        (scores,) = await self.plan.model.backend.score([branch], first.cache_scope)
        self.note_cache_hit(scores.cached_tokens)
        return scores.logprobs

    async def read(
        self, reader: TextReader, stream: AsyncIterator[Chunk]
    ) -> tuple[str, FinishReason]:
        """Keeps and sends the stream's tokens until the text ends. Returns that text."""
        pieces: list[str] = []
        async for chunk in stream:
            self.note_cache_hit(chunk.cached_tokens)
            text = ""
            for token in chunk.tokens:
                self.keep(token.id)
                text += reader.feed(token)
                if reader.has_ended:
                    break
            finish_reason = "stop" if reader.has_ended else chunk.finish_reason
            pieces.append(text + reader.flush() if finish_reason else text)
            self.emit(text=pieces[-1], tokens=reader.take_tokens())
            if finish_reason:
                return "".join(pieces), finish_reason
        raise BackendError("The backend's stream ended before the reply did.")

    def note_cache_hit(self, cached_tokens: int) -> None:
        """Only the first call tells: the later ones find the prompt that it computed."""
        if self.cached_tokens is None or (self._calls == 1 and not self.plan.scoring):
            self.cached_tokens = min(cached_tokens, len(self.plan.generation.prompt))

    def keep(self, token: int) -> None:
        self.context.append(token)
        self.produced += 1

    def take_back(self, byte_count: int) -> int:
        """Removes the context's last bytes, and returns how many tokens lay wholly within them."""
        vocabulary = self.plan.model.vocabulary
        removed, whole = b"", 0
        # A token may also hold text that stays, or the end of a character that began before it.
        while len(self.context) > len(self.plan.generation.prompt) and (
            len(removed) < byte_count or (removed[:1] and removed[0] & 0xC0 == 0x80)
        ):
            removed = vocabulary.spellings[self.context.pop()] + removed
            whole += len(removed) <= byte_count
        if stays := removed[: max(0, len(removed) - byte_count)].decode(errors="ignore"):
            self.context += vocabulary.spell(stays) or []
        return whole


async def _nothing() -> AsyncGenerator[Chunk]:
    yield Chunk([], 0, "length")
