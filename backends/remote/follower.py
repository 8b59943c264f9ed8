"""Follows an engine's tokens: checks each one, and decides where the reply ends. It does no I/O."""

from dataclasses import replace

from backends.base import Chunk, Generation, Token
from backends.grammar_mask import GrammarMask
from backends.remote.skipping import Skipper
from backends.tickets import current_ticket
from backends.vocabulary import Vocabulary
from schemas.errors import ContextLengthError, UpstreamError
from schemas.generation import FinishReason


class Follower:
    def __init__(
        self,
        generation: Generation,
        vocabulary: Vocabulary,
        mask: GrammarMask | None,
        skipper: Skipper | None = None,
    ) -> None:
        self.generation = generation
        self.tokens: list[int] = []
        self.needs_new_call = False
        """The engine's call is over, or should be cancelled, where the reply isn't."""
        self.pauses: frozenset[str] = frozenset()
        """Stop strings for the call that `rest` has described."""
        self._vocabulary = vocabulary
        self._mask = mask
        self._skipper = skipper
        self._ticket = current_ticket()
        self._call_start = 0
        self._call_end: int | None = None
        """Where a token limit of our own cuts the call."""
        self._has_lost_cache = False
        self._cached_tokens = 0

    def start(self) -> Chunk | None:
        """The whole reply, if it needs no engine.

        A forced opening is left to the engine, which often spells it in other tokens than the
        tokenizer does, and would then write another reply.
        """
        return self._ending([])

    def rest(self, context_length: int | None, *, has_own_slot: bool = False) -> Generation:
        """What to ask an engine for. With `has_own_slot`, no other reply waits for its cache."""
        whole, done, vocabulary = self.generation, len(self.tokens), self._vocabulary
        self.needs_new_call, self._call_start = False, done
        prompt = [*whole.prompt, *self.tokens]
        max_tokens, grammar = whole.max_tokens - done, whole.grammar
        if context_length and (max_tokens := min(max_tokens, context_length - len(prompt))) < 1:
            raise ContextLengthError(f"the prompt has {len(prompt)}", context_length, param=None)
        if skipper := self._skipper:
            grammar = skipper.grammar() if done else grammar
            # Pauses come and go with the load, and each one changes the draws after it.
            may_pause = has_own_slot and not whole.sampling.is_repeatable
            self.pauses = skipper.pauses(keeps_cache=may_pause and not self._has_lost_cache)
            self._call_end = None
            if (horizon := skipper.horizon(done)) and horizon < max_tokens:
                max_tokens, self._call_end = horizon, done + horizon
        # Engines let a control token stand for its spelling in a grammar. In a reply it has none.
        controls = vocabulary.control_tokens - vocabulary.stop_tokens if self._mask else ()
        return replace(
            whole,
            prompt=prompt,
            replied=whole.replied + done,
            max_tokens=max_tokens,
            min_tokens=min(max_tokens, max(0, whole.min_tokens - done)),
            banned_tokens=whole.banned_tokens.union(t for t in controls if t < len(vocabulary)),
            grammar=grammar,
        )

    def read(self, chunk: Chunk) -> Chunk:
        """What of an engine's chunk belongs to the reply, with any forced text after it."""
        kept: list[Token] = []
        if not self._call_start:
            self._cached_tokens = min(chunk.cached_tokens, len(self.generation.prompt))
        elif chunk.cached_tokens < len(self.generation.prompt):
            self._has_lost_cache = True
        for token in chunk.tokens:
            if end := self._take(token, kept):
                return end
            if self._skipper and self._skipper.wants_new_call():
                return self._leave_call(kept)
        is_cut = chunk.finish_reason == "length" and len(self.tokens) == self._call_end
        if chunk.finish_reason != "stop" and not is_cut:
            return Chunk(kept, self._cached_tokens, chunk.finish_reason)
        is_expected = not self._mask or is_cut or self._has_paused()
        if not is_expected or len(self.tokens) == self._call_start:
            raise UpstreamError("The upstream stopped before the reply's end.")
        return self._leave_call(kept)

    def _take(self, token: Token, kept: list[Token]) -> Chunk | None:
        """Adds one of the engine's tokens. Returns the last chunk if the reply ends with it."""
        self._check(token)
        kept.append(token)
        self.tokens.append(token.id)
        if token.id in self.generation.stop_tokens:
            return Chunk(kept, self._cached_tokens, "stop")
        if self._mask:
            self._mask.accept(token.id)
        if self._skipper:
            self._skipper.read([token.id])
        return self._ending(kept)

    def _leave_call(self, kept: list[Token]) -> Chunk:
        if end := self._skip(kept):
            return end
        self.needs_new_call = True
        return Chunk(kept, self._cached_tokens)

    def _skip(self, kept: list[Token]) -> Chunk | None:
        """Adds the forced text that comes next. Returns the last chunk if the reply ends there."""
        if not (self._mask and self._skipper):
            return None
        forced = self._skipper.skip(self._mask, self.generation.max_tokens - len(self.tokens))
        self._ticket.jumped_tokens += len(forced)
        self.tokens += forced
        kept += map(Token, forced)
        return self._ending(kept)

    def _ending(self, kept: list[Token]) -> Chunk | None:
        """The last chunk, if there is no room left, or the grammar leaves the model no say."""
        room = self.generation.max_tokens - len(self.tokens)
        ending = self._mask.ending() if self._mask else None
        if ending is None or (ending and self.generation.alternatives is not None):
            return None if room else Chunk(kept, self._cached_tokens, "length")
        self._ticket.jumped_tokens += len(ending[:room])
        reason: FinishReason = "stop" if len(ending) <= room else "length"
        return Chunk([*kept, *map(Token, ending[:room])], self._cached_tokens, reason)

    def _has_paused(self) -> bool:
        # A token that ends inside a character puts the pause off until that character is whole.
        written = self._vocabulary.text_of(self.tokens[self._call_start :])
        return any(pause.encode() in written for pause in self.pauses)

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
