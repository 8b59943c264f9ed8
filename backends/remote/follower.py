"""Follows an engine's tokens: checks each one, and decides where the reply ends. It does no I/O."""

from dataclasses import replace

from backends.base import Chunk, Generation, Token
from backends.grammar_mask import GrammarMask
from backends.vocabulary import Vocabulary
from schemas.errors import ContextLengthError, UpstreamError
from schemas.generation import FinishReason


class Follower:
    def __init__(
        self, generation: Generation, vocabulary: Vocabulary, mask: GrammarMask | None
    ) -> None:
        self.generation = generation
        self.tokens: list[int] = []
        self.needs_new_call = False
        """The engine has stopped where the reply doesn't."""
        self._vocabulary = vocabulary
        self._mask = mask
        self._call_start: int | None = None
        self._cached_tokens = 0

    def rest(self, context_length: int | None) -> Generation:
        """What to ask an engine for."""
        whole, done, vocabulary = self.generation, len(self.tokens), self._vocabulary
        self.needs_new_call, self._call_start = False, done
        prompt = [*whole.prompt, *self.tokens]
        max_tokens = whole.max_tokens - done
        if context_length and (max_tokens := min(max_tokens, context_length - len(prompt))) < 1:
            raise ContextLengthError(f"the prompt has {len(prompt)}", context_length, param=None)
        # Engines let a control token stand for its spelling in a grammar. In a reply it has none.
        controls = vocabulary.control_tokens - vocabulary.stop_tokens if self._mask else ()
        return replace(
            whole,
            prompt=prompt,
            replied=whole.replied + done,
            max_tokens=max_tokens,
            min_tokens=min(max_tokens, max(0, whole.min_tokens - done)),
            banned_tokens=whole.banned_tokens.union(t for t in controls if t < len(vocabulary)),
        )

    def determined(self) -> Chunk | None:
        """The rest of the reply, if the grammar leaves the model no say in it."""
        if self._mask is None or (ending := self._mask.ending()) is None:
            return None
        if ending and self.generation.alternatives is not None:
            return None
        room = self.generation.max_tokens - len(self.tokens)
        reason: FinishReason = "stop" if len(ending) <= room else "length"
        return Chunk(list(map(Token, ending[:room])), self._cached_tokens, reason)

    def read(self, chunk: Chunk) -> Chunk:
        """What of an engine's chunk belongs to the reply."""
        generation, kept = self.generation, []
        if not self._call_start:
            self._cached_tokens = chunk.cached_tokens
        for token in chunk.tokens:
            self._check(token)
            kept.append(token)
            self.tokens.append(token.id)
            if token.id in generation.stop_tokens:
                return Chunk(kept, self._cached_tokens, "stop")
            if self._mask:
                self._mask.accept(token.id)
            if end := self.determined():
                return replace(end, tokens=[*kept, *end.tokens])
            if len(self.tokens) == generation.max_tokens:
                return Chunk(kept, self._cached_tokens, "length")
        if chunk.finish_reason != "stop":
            return Chunk(kept, self._cached_tokens, chunk.finish_reason)
        # A grammar can't be taken up in its middle.
        if self._mask or len(self.tokens) == self._call_start:
            raise UpstreamError("The upstream stopped before the reply's end.")
        self.needs_new_call = True
        return Chunk(kept, self._cached_tokens)

    def _check(self, token: Token) -> None:
        generation = self.generation
        for each in (token.id, *(other for other, _ in token.alternatives)):
            if not (isinstance(each, int) and 0 <= each < len(self._vocabulary)):
                raise UpstreamError("The upstream wrote a token that the tokenizer doesn't have.")
        is_early = token.id in generation.stop_tokens and len(self.tokens) < generation.min_tokens
        if is_early or token.id in generation.banned_tokens:
            raise UpstreamError("The upstream wrote a token that it was told not to.")
        if self._mask and not self._mask.allows(token.id):
            raise UpstreamError(
                "The upstream did not enforce the constraint. An engine that has a reasoning "
                "parser may hold constraints back: start it without one."
            )
