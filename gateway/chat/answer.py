"""From one reply's tokens to its text. It does no I/O."""

import codecs
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from backends.base import Chunk, Token
from backends.vocabulary import Vocabulary
from gateway.chat.stops import StopFinder
from schemas.generation import ChoiceLogprob, FinishReason


@dataclass(frozen=True, slots=True)
class PlacedToken:
    token: Token
    offset: int
    """Where its text starts in the reply, in characters."""


@dataclass(frozen=True, slots=True)
class Delta:
    """A piece of the reply numbered `index`, or all of it."""

    index: int
    text: str = ""
    tokens: Sequence[PlacedToken] = ()
    finish_reason: FinishReason | None = None
    choice_logprobs: list[ChoiceLogprob] | None = None


@dataclass(frozen=True)
class TextRules:
    vocabulary: Vocabulary
    stop_strings: Sequence[str] = ()
    stop_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0
    prefix: str = ""
    """The template's own space before a reply, which is not part of the text."""


class Answer:
    """Releases whole characters only, and a token only once its text is released."""

    def __init__(self, index: int, rules: TextRules) -> None:
        self.token_count = 0
        self.cached_tokens: int | None = None
        self._index = index
        self._rules = rules
        self._prefix = rules.prefix
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = StopFinder(rules.stop_strings)
        self._unreleased: deque[PlacedToken] = deque()
        self._decoded = 0
        self._released = 0

    def feed(self, chunk: Chunk) -> Delta:
        self.cached_tokens = chunk.cached_tokens
        text = ""
        for token in chunk.tokens:
            text += self._take(token)
            if self._stops.found:
                return self._release(text, "stop")
        if chunk.finish_reason:
            # Bytes still in the decoder are a character that was cut off. They are dropped.
            text += self._stops.flush()
        return self._release(text, chunk.finish_reason)

    def _take(self, token: Token) -> str:
        self.token_count += 1
        if token.id in self._rules.stop_tokens:
            return ""
        if token.logprob is not None:
            self._unreleased.append(PlacedToken(token, self._decoded))
        if text := self._decoder.decode(self._rules.vocabulary.text(token.id)):
            text, self._prefix = text.removeprefix(self._prefix), ""
        self._decoded += len(text)
        return self._stops.feed(text, armed=self.token_count > self._rules.min_tokens)

    def _release(self, text: str, finish_reason: FinishReason | None) -> Delta:
        self._released += len(text)
        everything = finish_reason is not None and not self._stops.found
        tokens = []
        while self._unreleased and (everything or self._unreleased[0].offset < self._released):
            tokens.append(self._unreleased.popleft())
        return Delta(self._index, text, tokens, finish_reason)
