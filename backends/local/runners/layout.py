"""A batch as the flat arrays that kernels take, and the cache that they share."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from backends.local.ops import Ops, Spans
from backends.local.sequences import Batch


@dataclass(frozen=True)
class LayerShape:
    key_heads: int
    key_size: int
    value_size: int
    window: int | None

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
    slots: np.ndarray
    spans: Spans

    @classmethod
    def of(cls, batch: Batch, capacity: int) -> "Layout":
        tokens: list[int] = []
        positions: list[int] = []
        for span in batch.spans:
            tokens += span.tokens[span.start : len(span.slots)]
            positions += range(span.start, len(span.slots))
        writes = [capacity] * batch.size
        for slot in batch.fresh:
            writes[batch.rows[slot]] = slot
        return cls(
            np.array([tokens, positions, writes]),
            np.array([batch.rows[slot] for slot in batch.reads] or [0]),
            np.concatenate([np.frombuffer(span.slots, np.int64) for span in batch.spans]),
            [(len(span.slots) - span.start, len(span.slots)) for span in batch.spans],
        )
