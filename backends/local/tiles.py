"""How a flat batch's attention is cut into tiles of queries, for any device's kernel."""

from collections.abc import Sequence

import numpy as np

Spans = np.ndarray
"""A row for each sequence of a batch: its first row, its count of rows, where its path starts
among the slots, and the path's length. Its rows are the last positions of its path."""

FIRST, QUERIES, PATH, LENGTH, SHIFT = range(5)
"""The columns of a table of tiles. A tile is neighbouring queries of one span, where the heads that
share a key head count as consecutive. The shift turns a row of the batch into a position."""


def spans_of(
    rows: Sequence[int] | np.ndarray,
    lengths: Sequence[int] | np.ndarray,
    paths: np.ndarray | None = None,
) -> Spans:
    """The spans with these counts of rows. By default their paths lie end to end."""
    starts = np.cumsum(lengths) - lengths if paths is None else paths
    return np.array([np.cumsum(rows) - rows, rows, starts, lengths], np.int64).T


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The concatenation of `range(start, start + count)` for each pair."""
    offsets = (starts - counts.cumsum() + counts).repeat(counts)
    numbers: np.ndarray = np.arange(len(offsets)) + offsets
    return numbers


def cut_tiles(spans: Spans, group: int, width: int) -> np.ndarray:
    """The tiles of up to `width` queries. `group` query heads share each key head."""
    counts = -(-spans[:, 1] * group // width)
    row, rows, path, length = spans.repeat(counts, 0).T
    # A span's last tile sees the most keys. It goes first, so that threads end together.
    skipped = -ranges(1 - counts, counts) * width
    queries = np.minimum(width, rows * group - skipped)
    return np.array([row * group + skipped, queries, path, length, length - rows - row]).T
