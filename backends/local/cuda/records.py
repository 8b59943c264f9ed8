"""A step's draws as the words that the drawing kernel reads."""

import struct
from collections.abc import Sequence

import numpy as np

from backends.local.sampling import Draw

# A draw's record has words of 32 bits: its row, its position, the seed's halves, top_k, where its
# mask and its edits start in the upload, the count of edits, the temperature, top_p, min_p and
# how many tokens it may heal.
_RECORD = struct.Struct("iiQiiiifffi")
RECORD_WORDS = _RECORD.size // 4


def pack(draws: Sequence[Draw], size: int) -> np.ndarray:
    """One upload for a vocabulary of that size: the draws' records, then their masks and edits."""
    end = len(draws) * RECORD_WORDS
    records: list[bytes] = []
    extras: list[np.ndarray] = []
    for draw in draws:
        settings, mask_at, edits_at, edits = draw.settings, 0, 0, 0
        if draw.mask is not None:
            mask_at, end = end, end + draw.mask.size
            extras.append(draw.mask)
        if draw.edits is not None:
            edits_at, edits, end = end, len(draw.edits), end + draw.edits.size
            extras.append(draw.edits)
        records.append(
            _RECORD.pack(
                draw.row,
                draw.position,
                settings.seed % 2**64,
                settings.top_k if settings.top_k and settings.top_k < size else 0,
                mask_at,
                edits_at,
                edits,
                0 if settings.is_greedy else settings.temperature,
                settings.top_p,
                settings.min_p,
                len(draw.prefixes.tokens) if mask_at and draw.prefixes else 0,
            )
        )
    return np.frombuffer(bytearray().join([*records, *(each.data for each in extras)]), np.int32)
