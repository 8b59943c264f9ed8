"""Token masks from xgrammar, and the tokens that a grammar leaves no choice about."""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np
import xgrammar

from backends.bitmasks import allows, bitmask_of
from backends.healing import Prefixes
from backends.openings import Openings
from backends.vocabulary import Vocabulary
from schemas.errors import BackendError, InvalidRequestError

# Masks are computed on the engine's thread, so every other request waits for them. Each earns
# the time to try about every token once, and a reply may overdraw that by a little.
MASK_SECONDS_PER_TOKEN = 6e-7
MASK_OVERDRAFT_SECONDS = 0.5


class TokenIndex:
    """What masks need to know about a vocabulary, worked out once."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.prefixes = Prefixes.of(vocabulary)
        by_text = sorted(range(len(vocabulary)), key=vocabulary.text)
        self._ids = np.array(by_text)
        self._texts = [vocabulary.text(token) for token in by_text]
        self.stop_bits = bitmask_of(np.isin(range(len(vocabulary)), list(vocabulary.stop_tokens)))
        self.openings = Openings(vocabulary)

    def extensions(self, text: bytes) -> np.ndarray:
        """The tokens that start with the text and go on."""
        first = bisect_right(self._texts, text)
        return self._ids[first : bisect_left(self._texts, text + b"\xff" * 4, first)]


class GrammarMask:
    """Where one reply stands in its grammar, and the tokens that may come next."""

    def __init__(self, grammar: xgrammar.CompiledGrammar, index: TokenIndex) -> None:
        self._matcher = xgrammar.GrammarMatcher(grammar)
        self._index = index
        self.prefixes = index.prefixes
        self._bits = np.empty_like(index.stop_bits)
        self._previews: list[tuple[int, np.ndarray]] = []
        self._overdraft = 0.0
        self._is_for_drawing = False
        self._refresh()

    def use_for_drawing(self) -> None:
        """From now on it also bans openings that would derail the model, though they are valid."""
        self._is_for_drawing = True
        self._index.openings.ban(self._bits, self._mask_after)

    @property
    def is_finished(self) -> bool:
        """Nothing but a stop token can follow, so there is no need to ask the model."""
        return np.array_equal(self._bits, self._index.stop_bits)

    @property
    def bits(self) -> np.ndarray:
        """xgrammar's bitmask of the tokens that may come next, shaped (1, words)."""
        return self._bits

    def allows(self, token: int) -> bool:
        return bool(allows(self._bits, token))

    @property
    def previews(self) -> list[np.ndarray]:
        """The mask after each token that `preview` has passed and `accept` has not."""
        return [bits for _, bits in self._previews]

    def preview(self, draft: Sequence[int]) -> int:
        """Works out the masks along a draft. Returns how many of its tokens the grammar allows."""
        self._previews, bits = [], self._bits
        for token in draft:
            if allows(self._index.stop_bits, token) or not allows(bits, token):
                break
            self._matcher.accept_token(token)
            self._fill(bits := np.empty_like(bits))
            self._previews.append((token, bits))
        if self._previews:
            self._matcher.rollback(len(self._previews))
        return len(self._previews)

    def accept(self, token: int) -> None:
        if not self._matcher.accept_token(token):
            raise BackendError("The sampled token breaks the grammar.")
        if self._previews and self._previews[0][0] == token and self._previews[0][1].any():
            self._bits = self._previews.pop(0)[1]
        else:
            self._refresh()

    def jump(self, limit: int) -> list[int]:
        """Accepts the text that must come next, in the tokens that the tokenizer gives it.

        It stops where an allowed token could run past the forced text. The model has seen `",`
        as one token, so forcing `"` alone would steer it off what it knows.
        """
        vocabulary = self._index.vocabulary
        text = self._matcher.find_jump_forward_string()
        rest = text.encode()
        forced: list[int] = []
        for token in (vocabulary.spell(text) or [])[:limit] if text else ():
            if len(longer := self._index.extensions(rest)):
                if forced:
                    self._refresh()
                if allows(self._bits, longer).any():
                    return forced
            if not self._matcher.accept_token(token):
                break
            forced.append(token)
            rest = rest[len(vocabulary.text(token)) :]
        if forced:
            self._refresh()
        return forced

    def ending(self) -> list[int] | None:
        """The rest of the reply, if the grammar leaves only one. It is not accepted."""
        if self.is_finished:
            return []
        if not (text := self._matcher.find_jump_forward_string()):
            return None
        ahead, bits = self._matcher.fork(), np.empty_like(self._bits)
        if not ahead.accept_string(text) or not ahead.is_completed():
            return None
        ahead.fill_next_token_bitmask(bits)
        is_last = np.array_equal(bits, self._index.stop_bits)
        return self._index.vocabulary.spell(text) if is_last else None

    def _mask_after(self, token: int) -> np.ndarray:
        self._matcher.accept_token(token)
        self._matcher.fill_next_token_bitmask(bits := np.empty_like(self._bits))
        self._matcher.rollback(1)
        return bits

    def _refresh(self) -> None:
        self._previews = []
        self._fill(self._bits)
        if not self._bits.any():
            raise InvalidRequestError("This model has no tokens that spell the required text.")

    def _fill(self, bits: np.ndarray) -> None:
        start = time.thread_time()
        self._matcher.fill_next_token_bitmask(bits)
        if self._is_for_drawing:
            self._index.openings.ban(bits, self._mask_after)
        earned = MASK_SECONDS_PER_TOKEN * len(self._index.vocabulary)
        self._overdraft = max(0, self._overdraft + time.thread_time() - start - earned)
        if self._overdraft > MASK_OVERDRAFT_SECONDS:
            raise InvalidRequestError("The grammar is too ambiguous: its masks take too long.")
