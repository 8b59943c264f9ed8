"""xgrammar's token bitmasks, which are shaped (1, words) with 32 tokens to a word."""

import numpy as np


def allows(mask: np.ndarray, tokens: np.ndarray | int) -> np.ndarray:
    """Whether the mask allows the token, or each of the tokens."""
    is_set: np.ndarray = mask[0][tokens >> 5] >> (tokens & 31) & 1 == 1
    return is_set


def bitmask_of(is_allowed: np.ndarray) -> np.ndarray:
    """From a boolean for each token."""
    padded = np.pad(is_allowed, (0, -len(is_allowed) % 32))
    return np.packbits(padded, bitorder="little").view(np.int32)[None]
