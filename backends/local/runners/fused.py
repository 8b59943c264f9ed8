"""The fastest path: a flat batch through a fused decoder."""

from torch import Tensor

from backends.local.cuda.graphs import Graphs
from backends.local.devices import finite
from backends.local.fused_decoder import FusedDecoder
from backends.local.runners.layout import Layout
from backends.local.sequences import Batch


class FusedRunner:
    def __init__(self, decoder: FusedDecoder, capacity: int, *, uses_graphs: bool = False) -> None:
        self.capacity = capacity
        self.decoder = decoder
        ops = decoder.ops
        caches = (shape.allocate(capacity, ops) for shape in decoder.shapes)
        self._logits = decoder.over(
            [(ops.array(keys), ops.array(values)) for keys, values in caches]
        )
        self.graphs = (
            Graphs(self._logits, decoder.group, capacity, decoder.device) if uses_graphs else None
        )

    def can_resume(self, slot: int) -> bool:
        return True

    def exact(self, rows: list[int], tokens: list[int]) -> Tensor | None:
        return None

    def forward(self, batch: Batch) -> Tensor:
        layout, ops = Layout.of(batch, self.capacity), self.decoder.ops
        if self.graphs and self.graphs.takes(layout):
            logits = self.graphs.run(layout)
        else:
            plan = ops.plan(layout.slots, layout.spans, self.decoder.group, is_causal=True)
            logits = self._logits(ops.indices(layout.columns), ops.indices(layout.reads), plan)
        return logits[: len(batch.reads)] if batch.reads else finite(logits)[:0]
