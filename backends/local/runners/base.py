from typing import Protocol

from torch import Tensor

from backends.local.sequences import Batch


class Runner(Protocol):
    @property
    def capacity(self) -> int:
        """How many cache slots it has."""

    def can_resume(self, slot: int) -> bool:
        """Whether a span can start right after this cached slot."""

    def forward(self, batch: Batch) -> Tensor:
        """The logits of `batch.reads`, shaped (reads, vocabulary). They hold until the next pass.

        A pass that may have put NaN in the cache has it in its logits too, for which a batch with
        no reads may get one row.
        """

    def exact(self, rows: Tensor, tokens: Tensor) -> Tensor | None:
        """Those cells of the head's last result in float32, before any cap or scale, if it can."""
