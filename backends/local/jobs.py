"""The two things a sequence is run for: choosing tokens, and scoring given ones."""

from collections.abc import Sequence
from dataclasses import replace

from backends.base import Branch, Chunk, Generation, Token
from backends.grammar_mask import GrammarMask
from backends.local import sequences
from backends.local.drafts import Drafter
from backends.local.sampling import Draw, Sampler
from backends.local.worker import Mailbox
from schemas.generation import FinishReason

# Roughly how often forced text follows a token that was chosen under a grammar.
_JUMP_CHANCE = 0.3


class Decoding(sequences.Sequence):
    """Its tokens are the prompt, the reply as far as it was reported, forced tokens and a draft."""

    def __init__(self, generation: Generation, mailbox: Mailbox[Chunk]) -> None:
        prompt, scope = generation.prompt, generation.cache_scope
        super().__init__(list(prompt), len(prompt) - 1, scope, generation.images, mailbox.ticket)
        self.generation = generation
        self.mailbox = mailbox
        self.finish_reason: FinishReason | None = None
        self.draft: list[int] = []
        self.reported = len(prompt)
        self.unreported: list[int] = []
        """Forced tokens that wait for their log-probabilities."""
        self.room = generation.max_tokens
        """How many more tokens the reply may have."""
        self.has_delivered = False
        self._sampler = Sampler(generation)
        self._drafter = Drafter()
        self._mask: GrammarMask | None = None
        self._jumps = False
        self._outbox: list[Token] = []

    @property
    def is_done(self) -> bool:
        return self.finish_reason is not None and not self.unreported

    def constrain(self, mask: GrammarMask, *, jumps: bool) -> None:
        self._mask, self._jumps = mask, jumps
        mask.use_for_drawing()
        self._follow_grammar(mask)

    def draws(self, rows: list[int]) -> list[Draw]:
        """How to choose from the row after its last token, and from those after its draft's."""
        sampler, mask = self._sampler, self._mask
        draws = [sampler.draw(rows[0])]
        if self.draft:
            for row, token in zip(rows[1:], self.draft, strict=False):
                sampler = sampler.after(token)
                draws.append(replace(sampler.draw(row), follows=token))
        if mask:
            for draw, bits in zip(draws, [mask.bits, *mask.previews], strict=False):
                draw.mask, draw.prefixes = bits, mask.prefixes
        return draws

    def receive(self, tokens: list[Token]) -> int | None:
        """Takes its forced tokens as they were described, and then the results of its draws.

        If that settles a draft, it returns how many of the computed positions are still valid.
        """
        if forced := len(self.unreported):
            self._report(tokens[:forced])
            self.unreported, tokens = self.unreported[len(tokens) :], tokens[forced:]
        if not tokens:
            return None
        if not self.draft:
            self._append(tokens[0], None)
            return None
        guesses: list[int | None] = [*self.draft, None]
        del self.tokens[-len(self.draft) :]
        self.draft, self.read_from = [], 0
        for token, drafted in zip(tokens, guesses, strict=False):
            valid = len(self.tokens)
            self._append(token, drafted)
            if token.id != drafted or self.finish_reason or len(self.tokens) > valid + 1:
                break
        return valid

    def chance_of_more(self, *, drafts: bool) -> float:
        """How likely it is that knowing its next token lets the step after take more than one."""
        return max(_JUMP_CHANCE * self._jumps, self._drafter.chance(self.tokens) if drafts else 0)

    def guess(self, row_cost: float, most: int) -> None:
        draft = self._drafter.draft(self.tokens, row_cost)[: min(most, self.room - 1)]
        self.draft = draft[: self._mask.preview(draft)] if self._mask else draft
        self.tokens += self.draft

    def take_chunk(self) -> Chunk:
        tokens, self._outbox, self.has_delivered = self._outbox, [], True
        cached = min(self.cached_tokens or 0, len(self.generation.prompt))
        return Chunk(tokens, cached, self.finish_reason if self.is_done else None)

    def _append(self, token: Token, drafted: int | None) -> None:
        """Adds the token that the model chose, and any that must follow it."""
        self._drafter.learn(token.id, drafted)
        self._extend(token.id)
        self._report([token])
        if token.id in self.generation.stop_tokens:
            self.finish_reason = "stop"
        elif self._mask is not None:
            self._mask.accept(token.id)
            self._follow_grammar(self._mask)
        elif not self.room:
            self.finish_reason = "length"

    def _extend(self, token: int) -> None:
        self.tokens.append(token)
        self._sampler.record(token)
        self.room -= 1

    def _report(self, tokens: list[Token]) -> None:
        self._outbox += tokens
        self.reported += len(tokens)
        # The step that is under way may have read further.
        if self.read_from < self.reported:
            self.read_from = self.reported - 1

    def _follow_grammar(self, mask: GrammarMask) -> None:
        if self._jumps and (forced := mask.jump(self.room)):
            for token in forced:
                self._extend(token)
            self.mailbox.ticket.jumped_tokens += len(forced)
            if self.generation.alternatives is None:
                self._report(list(map(Token, forced)))
            else:
                self.unreported = forced
        if mask.is_finished:
            self.finish_reason = "stop"
        elif not self.room:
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
