"""The fastest path: a flat batch through a fused decoder."""

from torch import Tensor

from backends.local.fused_decoder import FusedDecoder
from backends.local.runners.slotted import SlottedRunner
from backends.local.sequences import Batch


class FusedRunner(SlottedRunner):
    def __init__(self, decoder: FusedDecoder, capacity: int) -> None:
        self.decoder = decoder
        ops = decoder.ops
        caches = (shape.allocate(capacity, ops) for shape in decoder.shapes)
        run = decoder.over([(ops.array(keys), ops.array(values)) for keys, values in caches])
        super().__init__(run, ops, decoder.shapes, capacity, decoder.positions)

    def forward(self, batch: Batch) -> Tensor:
        # The head stays out of the graphs, so that it computes only the rows that are read.
        (states,) = self._results(batch)
        return self.decoder.logits(states)
