"""Guesses a reply's next tokens from where its last ones stood before. It holds no tensors.

A guess only adds rows to a pass. Each token is still chosen as it would have been, and the rows
after the first wrong guess are thrown away.
"""

import math
from collections.abc import Sequence

# By how many tokens must match, the hits and misses that a reply starts with.
_PRIORS = {8: (3.0, 1.0), 4: (1.5, 1.5), 2: (1.0, 2.0), 1: (1.0, 6.0)}
_FORGETTING = 0.97
_LONGEST = 15


class Drafter:
    def __init__(self) -> None:
        self._text = ""
        """One character for each token, so that `rfind` does the search."""
        self._records = dict(_PRIORS)
        self._guess: tuple[int, int] | None = None
        """The length that matched, and the place of the token that followed it."""

    def chance(self, tokens: Sequence[int]) -> float:
        """How likely a guess at the next token is to be right."""
        if (known := len(self._text)) < len(tokens):
            self._text = text = self._text + "".join(map(chr, tokens[known:]))
            self._guess = None
            for length in self._records:
                if (found := text.rfind(text[-length:], 0, -1)) >= 0:
                    self._guess = length, found + length
                    break
        if self._guess is None:
            return 0
        hits, misses = self._records[self._guess[0]]
        return min(0.99, hits / (hits + misses))

    def draft(self, tokens: Sequence[int], row_cost: float) -> list[int]:
        """As many as are likelier to be right than `row_cost`, the price of a row in tokens."""
        chance = self.chance(tokens)
        if self._guess is None:
            return []
        start, count = self._guess[1], min(_LONGEST, int(math.log(row_cost, chance)))
        # What follows a match near the end is a period, and repeats.
        return (list(tokens[start : start + count]) * count)[:count]

    def learn(self, token: int, drafted: int | None) -> None:
        """From each chosen token. A guess that wasn't worth a row shows how good they are too."""
        if self._guess is None:
            return
        length, first = self._guess[0], ord(self._text[self._guess[1]])
        is_hit = token == (first if drafted is None else drafted)
        hits, misses = (_FORGETTING * count for count in self._records[length])
        self._records[length] = max(hits + is_hit, 0.01), misses + (not is_hit)
        if drafted is None:
            self._guess = None  # It has been judged, and the next token may get no new one.
