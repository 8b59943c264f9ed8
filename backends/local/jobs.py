"""The two things a sequence is run for: choosing tokens, and scoring given ones."""

from collections.abc import Sequence

from torch import Tensor

from backends.base import Branch, Chunk, Generation, Token
from backends.grammar_mask import GrammarMask
from backends.local import sequences
from backends.local.drafts import Drafter
from backends.local.sampling import Sampler, apply_mask, ban
from backends.local.worker import Mailbox
from schemas.generation import FinishReason


class Decoding(sequences.Sequence):
    """Its tokens are the prompt, the reply as far as it was reported, forced tokens and a draft."""

    def __init__(self, generation: Generation, mailbox: Mailbox[Chunk]) -> None:
        prompt, scope = generation.prompt, generation.cache_scope
        super().__init__(list(prompt), len(prompt) - 1, scope, generation.images, mailbox.ticket)
        self.generation = generation
        self.sampler = Sampler(generation.sampling, prompt, generation.replied)
        self.mailbox = mailbox
        self.finish_reason: FinishReason | None = None
        self.draft: list[int] = []
        self._drafter = Drafter()
        self._mask: GrammarMask | None = None
        self._jumps = False
        self._reported = len(prompt)
        self._outbox: list[Token] = []

    @property
    def _length(self) -> int:
        return len(self.tokens) - len(self.draft)

    @property
    def _room(self) -> int:
        return len(self.generation.prompt) + self.generation.max_tokens - self._length

    @property
    def unreported(self) -> list[int]:
        """Forced tokens that wait for their log-probabilities."""
        return self.tokens[self._reported : self._length]

    @property
    def is_done(self) -> bool:
        return self.finish_reason is not None and not self.unreported

    def constrain(self, mask: GrammarMask, *, jumps: bool) -> None:
        self._mask, self._jumps = mask, jumps
        self._follow_grammar()

    def restrict(self, logits: Tensor) -> None:
        """Applies all of the request's rules to its row of logits, in place."""
        generation = self.generation
        self.sampler.adjust(logits)
        if generation.banned_tokens:
            ban(generation.banned_tokens, logits)
        if generation.max_tokens - self._room < generation.min_tokens:
            ban(generation.stop_tokens, logits)
        if self._mask is not None:
            apply_mask(self._mask.bits, logits)

    def guess(self, row_cost: float, most: int) -> None:
        self.draft = self._drafter.draft(self.tokens, row_cost)[: min(most, self._room - 1)]
        self.tokens += self.draft

    def take_draft(self) -> list[int]:
        del self.tokens[self._length :]
        draft, self.draft = self.draft, []
        return draft

    def append(self, token: Token, drafted: int | None) -> None:
        """Adds the token that the model chose, and any that must follow it."""
        self._drafter.learn(token.id, drafted)
        self.read_from = len(self.tokens)
        self._extend([token.id])
        self.report(token)
        if token.id in self.generation.stop_tokens:
            self.finish_reason = "stop"
            return
        if self._mask is not None:
            self._mask.accept(token.id)
        self._follow_grammar()

    def report(self, token: Token) -> None:
        self._outbox.append(token)
        self._reported += 1

    def take_chunk(self) -> Chunk:
        tokens, self._outbox = self._outbox, []
        cached = min(self.cached_tokens or 0, len(self.generation.prompt))
        return Chunk(tokens, cached, self.finish_reason if self.is_done else None)

    def _extend(self, tokens: list[int]) -> None:
        self.tokens += tokens
        for token in tokens:
            self.sampler.record(token)

    def _follow_grammar(self) -> None:
        if self._mask is not None and self._jumps:
            self._extend(forced := self._mask.jump(self._room))
            self.mailbox.ticket.jumped_tokens += len(forced)
            if self.generation.alternatives is None:
                self.read_from = len(self.tokens) - 1
                for token in forced:
                    self.report(Token(token))
        if self._mask is not None and self._mask.is_finished:
            self.finish_reason = "stop"
        elif self._room == 0:
            self.finish_reason = "length"


class Scoring(sequences.Sequence):
    """Scores all of a branch's continuations that are `stem` and one more token."""

    def __init__(
        self, branch: Branch, stem: Sequence[int], scope: str, done: Mailbox[None]
    ) -> None:
        # The last token is only predicted, so it never goes through the model.
        context = branch.context
        super().__init__([*context, *stem], len(context) - 1, scope, branch.images, done.ticket)
        self.mailbox = done
        self.endings: list[int] = []
        self.logprobs: list[dict[int, float]] = []
        """For each position read so far, those of the tokens that are wanted there."""
        self._stem = stem

    @property
    def unscored(self) -> list[list[int]]:
        """For each position still to read, the tokens that are wanted there."""
        return [*([token] for token in self._stem), self.endings][len(self.logprobs) :]


Job = Decoding | Scoring
