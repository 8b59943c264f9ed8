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

    links: np.ndarray
    """By token, its longest prefix that is a token too, or -1. That one's entry is the next.

    A bracket leads through its longer forms first (see `openings.py`), which must not lead back to
    it. So they have their entries in further rows, and a link is an index into the flattened table.
    """

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> "Prefixes":
        size = len(vocabulary)
        links = np.full((3, size), -1, np.int32)
        texts = map(vocabulary.text, range(size))
        links[0] = [_longest_prefix(text, vocabulary.ids) for text in texts]
        for bracket, *longer in openings(vocabulary):
            # `[{"` is a longer form both of `[` and of `[{`.
            row = 1 if vocabulary.text(bracket).endswith(b"{") else 2
            chain = [row * size + token for token in longer]
            links.flat[[bracket, *chain]] = [*chain, links[0, bracket]]
        return cls(links)

    @cached_property
    def tokens(self) -> np.ndarray:
        """Those that have a prefix."""
        return np.flatnonzero(np.atleast_2d(self.links)[0] >= 0).astype(np.int32)

    def heal(self, logits: np.ndarray, mask: np.ndarray) -> None:
        """Changes one row in place, before the mask is applied to it."""
        banned = self.tokens[~allows(mask, self.tokens)]
        values = logits[banned]
        if len(banned) > MOST_HEALED:
            is_kept = values >= np.partition(values, -MOST_HEALED)[-MOST_HEALED]
            banned, values = banned[is_kept], values[is_kept]
        for token in banned[np.argsort(-values, kind="stable")[:MOST_HEALED]].tolist():
            link = int(self.links.flat[token])
            while link >= 0 and not allows(mask, link % len(logits)):
                link = int(self.links.flat[link])
            if link >= 0:
                prefix = link % len(logits)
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
