"""A batch as the flat arrays that kernels take, and the cache that they share."""

from array import array
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from backends.local.ops import HeadShape, Ops
from backends.local.sequences import Batch
from backends.local.tiles import Spans, ranges, spans_of


@dataclass(frozen=True)
class LayerShape:
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    window: int | None

    def head_shape(self, ops: Ops) -> HeadShape:
        return HeadShape(self.heads, self.key_heads, self.key_size, self.value_size, ops.dtype)

    def allocate(self, capacity: int, ops: Ops) -> tuple[Tensor, Tensor]:
        """Its keys and its values.

        The extra slot takes the writes of rows that are cached already, so a slot never changes
        once it is filled.
        """
        shape = capacity + 1, self.key_heads
        return ops.reserve([*shape, self.key_size]), ops.reserve([*shape, self.value_size])


@dataclass(frozen=True)
class Layout:
    columns: np.ndarray
    """Shaped (3, rows): each row's token, its position, and the slot that it fills."""
    reads: np.ndarray
    """The rows whose logits are wanted. A model needs at least one, so it may be a stand-in."""
    spans: Spans
    changes: np.ndarray
    """Shaped (2, count): places in the table of paths, and the slots that they lack."""

    @classmethod
    def of(cls, batch: Batch, capacity: int, lane_length: int) -> "Layout":
        tokens: list[int] = []
        numbers: list[int] = []
        unsent = array("q")
        for span in batch.spans:
            end = len(span.slots)
            tokens += span.tokens[span.start : end]
            unsent += span.slots[span.sent :]
            numbers += span.start, end, span.sent, span.lane * lane_length
        starts, ends, sent, paths = np.array(numbers).reshape(-1, 4).T
        writes, rows = [capacity] * batch.size, batch.rows
        for slot in batch.fresh:
            writes[rows[slot]] = slot
        return cls(
            np.array([tokens, ranges(starts, ends - starts), writes]),
            np.array([rows[slot] for slot in batch.reads] or [0]),
            spans_of(ends - starts, ends, paths),
            np.array([ranges(paths + sent, ends - sent), np.frombuffer(unsent, np.int64)]),
        )
