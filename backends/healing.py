"""Gives the probability of a token that a grammar bans to the part of it that the grammar allows.

A model that wants to end a string and go on writes `",` as one token. If only `"}` may follow, a
mask alone would leave it the next best token, which is often a comma inside the string. What it
meant first was to close the string, so `"` gets that probability.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from backends.bitmasks import allows
from backends.openings import openings
from backends.vocabulary import Vocabulary

MOST_HEALED = 8
"""How many banned tokens pass on their probability: the likeliest of those with a prefix."""


@dataclass(frozen=True, eq=False)
class Prefixes:
    """How a vocabulary's tokens can be cut short."""

    longest: np.ndarray
    """By token, its longest prefix that is a token too, or -1. That one's entry is the next.

    A token that ends in a bracket leads through its longer forms first; see `openings.py`.
    """

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> "Prefixes":
        texts = map(vocabulary.text, range(len(vocabulary)))
        longest = np.array([_longest_prefix(text, vocabulary.ids) for text in texts], np.int32)
        chains = [(chain, int(longest[chain[0]])) for chain in openings(vocabulary)]
        for chain, prefix in chains:
            longest[chain] = [*chain[1:], prefix]
        return cls(longest)

    @cached_property
    def tokens(self) -> np.ndarray:
        """Those that have a prefix."""
        return np.flatnonzero(self.longest >= 0).astype(np.int32)

    def heal(self, logits: np.ndarray, mask: np.ndarray) -> None:
        """Changes one row in place, before the mask is applied to it."""
        banned = self.tokens[~allows(mask, self.tokens)]
        values = logits[banned]
        if len(banned) > MOST_HEALED:
            is_kept = values >= np.partition(values, -MOST_HEALED)[-MOST_HEALED]
            banned, values = banned[is_kept], values[is_kept]
        for token in banned[np.argsort(-values, kind="stable")[:MOST_HEALED]].tolist():
            prefix = int(self.longest[token])
            while prefix >= 0 and not allows(mask, prefix):
                prefix = int(self.longest[prefix])
            if prefix >= 0:
                with np.errstate(invalid="ignore"):  # The engine reports NaN.
                    logits[prefix] = np.logaddexp(logits[prefix], logits[token])


def _longest_prefix(text: bytes, ids: dict[bytes, int]) -> int:
    """A word or a number is never cut, since its start would be another value.

    A prefix of white space alone doesn't count either. It says nothing of what the model meant, and
    would favour whichever value happens to be spelled with a space of its own.
    """
    for end in range(len(text) - 1, len(text) - len(text.lstrip()), -1):
        if text[end] < 128 and not text[end : end + 1].isalnum() and text[:end] in ids:
            return ids[text[:end]]
    return -1
