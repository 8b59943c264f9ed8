"""Counts a body's JSON values without building them. Millions would stall the event loop."""

import re

from schemas.errors import TooLargeError

MAX_VALUES = 2**19
# They cost little, and a batch of long prompts has far more of them.
MAX_TOKEN_IDS = 3_000_000

# From the end of a key to the next string.
_TOKEN_IDS = re.compile(rb"\s*+:[0-9,\[\]}\s]*+")


def check_values(body: bytes) -> None:
    """An empty array or object counts twice. Invalid JSON that passes fails in the parser."""
    if _count(body) <= MAX_VALUES:  # What stands in strings only adds to this count.
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Each value has at most four quotes, with its key's.
    if unescaped.count(b'"') > 4 * MAX_VALUES:
        raise _too_many(MAX_VALUES, "JSON values")
    pieces = unescaped.split(b'"')
    strings, outside = pieces[1::2], pieces[::2]
    ids = sum(
        after.count(b",")
        for string, after in zip(strings, outside[1:], strict=False)
        if string == b"prompt" and _TOKEN_IDS.fullmatch(after)
    )
    if ids > MAX_TOKEN_IDS:
        raise _too_many(MAX_TOKEN_IDS, "token ids")
    if _count(b"".join(outside)) - ids > MAX_VALUES:
        raise _too_many(MAX_VALUES, "JSON values")


def _count(text: bytes) -> int:
    """Every value but the outermost follows one of these marks."""
    return 1 + sum(map(text.count, (b",", b"[", b"{")))


def _too_many(limit: int, things: str) -> TooLargeError:
    return TooLargeError(f"The body has more than {limit} {things}.")
