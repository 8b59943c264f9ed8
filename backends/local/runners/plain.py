"""A plug-in's function from tokens to logits. It keeps nothing between steps."""

import torch
from torch import Tensor

from backends.local.sequences import Batch
from backends.plugins import Logits
from schemas.errors import SetupError


class PlainRunner:
    def __init__(self, logits: Logits, width: int, capacity: int) -> None:
        self.capacity = capacity
        self._logits = logits
        if (shape := tuple(torch.as_tensor(logits([0, 0], 2)).shape)) != (2, width):
            raise SetupError(f"its logits for two tokens have the shape {shape}, not {(2, width)}")

    def can_resume(self, slot: int) -> bool:
        return False

    def exact(self, rows: Tensor, tokens: Tensor) -> Tensor | None:
        return None

    def forward(self, batch: Batch) -> Tensor:
        rows: dict[int, Tensor] = {}
        for span in batch.spans:
            end = len(span.slots)
            reads = (at for at in range(span.start, end) if span.slots[at] in batch.reads)
            if (first := next(reads, None)) is not None:
                # A copy, since the plug-in may fill the same buffer for the next sequence.
                logits = torch.as_tensor(self._logits(span.tokens[:end], end - first)).clone()
                rows.update(zip(span.slots[first:], logits, strict=True))
        wanted = [rows[slot] for slot in batch.reads]
        return torch.stack(wanted) if wanted else torch.empty(0, 1)
