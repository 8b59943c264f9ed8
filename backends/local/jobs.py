"""The two things a sequence is run for: choosing tokens, and scoring given ones."""

from collections.abc import Sequence

from torch import Tensor

from backends.base import Chunk, Generation, Token
from backends.local import scheduler
from backends.local.grammar import GrammarMask
from backends.local.sampling import Sampler
from backends.local.worker import Mailbox
from schemas.errors import InvalidRequestError
from schemas.generation import FinishReason


class Decoding(scheduler.Sequence):
    def __init__(self, generation: Generation, mask: GrammarMask | None) -> None:
        prompt = generation.prompt
        super().__init__(list(prompt), len(prompt) - 1, generation.cache_scope)
        self.generation = generation
        self.sampler = Sampler(generation.sampling, prompt)
        self.mailbox: Mailbox[Chunk] = Mailbox()
        self._mask = mask
        self._check_mask()

    @property
    def _produced(self) -> int:
        return len(self.tokens) - len(self.generation.prompt)

    def restrict(self, logits: Tensor) -> None:
        """Applies all of the request's rules to its row of logits, in place."""
        self.sampler.adjust(logits)
        if self._produced < self.generation.min_tokens:
            logits[list(self.generation.stop_tokens)] = -float("inf")
        if self._mask is not None:
            self._mask.apply(logits)

    def append(self, token: Token) -> Chunk:
        self.tokens.append(token.id)
        self.sampler.record(token.id)
        return Chunk([token], self.cached_tokens or 0, self._finish_reason(token.id))

    def _finish_reason(self, token: int) -> FinishReason | None:
        if token in self.generation.stop_tokens:
            return "stop"
        if self._mask is not None:
            self._mask.accept(token)
            self._check_mask()
            if self._mask.is_finished:
                return "stop"
        return "length" if self._produced >= self.generation.max_tokens else None

    def _check_mask(self) -> None:
        if self._mask is not None and self._mask.is_dead_end:
            raise InvalidRequestError("This model has no tokens that spell the required text.")


class Scoring(scheduler.Sequence):
    def __init__(
        self, context: Sequence[int], continuation: Sequence[int], scope: str, done: Mailbox[None]
    ) -> None:
        # The last token is only predicted, so it never goes through the model.
        super().__init__([*context, *continuation[:-1]], len(context) - 1, scope)
        self.mailbox = done
        self.logprobs: list[float] = []
        self._continuation = continuation

    @property
    def unscored(self) -> Sequence[int]:
        return self._continuation[len(self.logprobs) :]


Job = Decoding | Scoring
