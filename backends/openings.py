"""Keeps a model from opening a container with a token that it only uses before a line break.

A tokenizer writes `{"` as one token, so a model that picks `{` alone means to start a new line.
Where the grammar allows none, it must write a `"` that it has never seen there, and goes on with an
empty key or an empty array. So that token is banned, and healing passes its probability on.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from backends.bitmasks import allows, bitmask_of
from backends.vocabulary import Vocabulary

_CONTENTS = {b"{": (b'"',), b"[": (b'"', b"{", b'{"', b"[")}
_JOINING = {b"{": b'"}', b"[": b'"{[]'}
# A mask with more words in use than this is one for free text, where a bracket opens nothing.
_MOST_WORDS = 256


def openings(vocabulary: Vocabulary) -> list[list[int]]:
    """Each token that ends in a bracket, followed by those that also start its first member."""
    ids = vocabulary.ids
    brackets = (text for text in ids if text[-1:] in _CONTENTS)
    longer = ([text, *(text + each for each in _CONTENTS[text[-1:]])] for text in brackets)
    chains = ([ids[text] for text in texts if text in ids] for texts in longer)
    return [chain for chain in chains if len(chain) > 1]


class Openings:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokens = np.array([chain[0] for chain in openings(vocabulary)], np.int32)
        texts = map(vocabulary.text, range(len(vocabulary)))
        self._first_bytes = np.array([text[0] if text else 256 for text in texts])
        self._unjoined = cache(self._find_unjoined)

    def ban(self, mask: np.ndarray, mask_after: Callable[[int], np.ndarray]) -> None:
        """Bans such a token only if all that may follow it can be spelled with a longer one."""
        if np.count_nonzero(mask) > _MOST_WORDS:
            return
        for token in self._tokens[allows(mask, self._tokens)].tolist():
            if not (mask_after(token) & self._unjoined(token)).any():
                mask.view(np.uint32)[0, token // 32] ^= 1 << token % 32

    def _find_unjoined(self, token: int) -> np.ndarray:
        """The mask of the tokens whose first byte makes no token together with this one."""
        text, ids = self._vocabulary.text(token), self._vocabulary.ids
        joined = [byte for byte in _JOINING[text[-1:]] if text + bytes([byte]) in ids]
        return bitmask_of(~np.isin(self._first_bytes, joined))
