"""What it takes to choose a reply's next token, as plain data that any device can act on."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from backends.base import Generation, Sampling
from backends.healing import Prefixes

# The columns of a table of edits. A logit gets the bias, then the penalty, then loses the offset.
TOKEN, BIAS, PENALTY, OFFSET = range(4)
_NEUTRAL = np.array([0, 0, 1, 0], np.float32)


@dataclass(slots=True)
class Draw:
    """One choice of a token from one row of logits."""

    row: int
    settings: Sampling
    position: int = 0
    """With the seed, it decides the random numbers, so a reply is the same in one call or two."""
    edits: np.ndarray | None = None
    """A row for each token whose logit changes, in float32."""
    mask: np.ndarray | None = None
    """xgrammar's bitmask of the tokens that are allowed, shaped (1, words)."""
    prefixes: Prefixes | None = None
    """With a mask: where the probability of a banned token goes. A step's draws share one."""
    follows: int | None = None
    """In a draft: the result only counts if the draw before it gave this token."""


Drawing = Callable[[Tensor, Sequence[Draw]], Tensor]
"""From logits shaped (rows, vocabulary), a token for each draw, on the same device.

Each token is in the vocabulary even if the logits are NaN, since the next pass may look it up
before anyone has checked them.
"""


class Sampler:
    """One reply's biases, bans and penalties, kept up to date token by token."""

    def __init__(self, generation: Generation) -> None:
        prompt, settings = generation.prompt, generation.sampling
        self._generation, self._settings = generation, settings
        self._position = len(prompt) - generation.replied
        self._may_stop_at = len(prompt) + generation.min_tokens
        self._penalises = settings.repetition_penalty != 1 or bool(
            settings.presence_penalty or settings.frequency_penalty
        )
        self._counts: Counter[int] = Counter()
        seen = list(set(prompt)) if settings.repetition_penalty != 1 else []
        self._rows = {token: row for row, token in enumerate(seen)}
        self._edits = np.tile(_NEUTRAL, (len(seen), 1))
        self._edits[:, TOKEN], self._edits[:, PENALTY] = seen, settings.repetition_penalty
        for token, bias in settings.logit_bias.items():
            self._edit(token)[BIAS] = bias
        early = generation.stop_tokens if generation.min_tokens else frozenset()
        for token in generation.banned_tokens | early:
            self._edit(token)[BIAS] = -np.inf
        for token in prompt[self._position :]:
            self.record(token)

    def draw(self, row: int) -> Draw:
        """The draw of its next token, which holds until `record` is called."""
        edits = self._edits[: len(self._rows)] if self._rows else None
        return Draw(row, self._settings, self._position, edits)

    def record(self, token: int) -> None:
        self._position += 1
        if self._penalises:
            settings, edit = self._settings, self._edit(token)
            self._counts[token] += 1
            edit[PENALTY] = settings.repetition_penalty
            edit[OFFSET] = (
                settings.presence_penalty + settings.frequency_penalty * self._counts[token]
            )
        if self._position == self._may_stop_at and self._generation.min_tokens:
            for stop in self._generation.stop_tokens - self._generation.banned_tokens:
                self._edit(stop)[BIAS] = self._settings.logit_bias.get(stop, 0)

    def after(self, token: int) -> "Sampler":
        """A copy that has recorded the token."""
        other = copy.copy(self)
        other._counts, other._rows = self._counts.copy(), self._rows.copy()
        other._edits = self._edits.copy()
        other.record(token)
        return other

    def _edit(self, token: int) -> np.ndarray:
        """The token's row of the table, which is added if it has none."""
        if (row := self._rows.setdefault(token, len(self._rows))) == len(self._edits):
            self._edits = np.vstack([self._edits, np.tile(_NEUTRAL, (row + 16, 1))])
        edit: np.ndarray = self._edits[row]
        edit[TOKEN] = token
        return edit
