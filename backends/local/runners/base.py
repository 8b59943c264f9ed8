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
        """The logits of `batch.reads`, shaped (reads, vocabulary)."""

    def exact(self, rows: list[int], tokens: list[int]) -> Tensor | None:
        """Those cells of the head's last result in float32, before any cap or scale, if it can."""
