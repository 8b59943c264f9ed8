"""What the runners over a shared cache have in common: getting a batch to the device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, cast

from torch import Tensor

from backends.local.ops import Ops, Pass
from backends.local.runners.layout import LayerShape, Layout
from backends.local.sequences import MOST_RUNNING, Batch
from backends.local.transfers import fill_placeholders

if TYPE_CHECKING:
    from backends.local.cuda.graphs import Graphs
    from backends.local.cuda.ops import CudaOps


class SlottedRunner(ABC):
    """It keeps each running sequence's path on the device, and sends only what has changed."""

    def __init__(
        self, run: Pass, ops: Ops, layers: Sequence[LayerShape], capacity: int, context_length: int
    ) -> None:
        self.capacity = capacity
        self.graphs: Graphs | None = None
        self._run, self._ops = run, ops
        self._shapes = list(dict.fromkeys(layer.head_shape(ops) for layer in layers))
        self._lane_length = min(capacity, context_length)
        self._paths = ops.reserve_indices(MOST_RUNNING * self._lane_length)

    def can_resume(self, slot: int) -> bool:
        return True

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor: ...

    def exact(self, rows: Tensor, tokens: Tensor) -> Tensor | None:
        return None

    def capture_graphs(self, most_rows: int) -> None:
        """On a GPU, batches of up to that many rows are replayed from then on."""
        from backends.local.cuda.graphs import Graphs

        ops, rows = cast("CudaOps", self._ops), min(most_rows, self.capacity)
        self.graphs = Graphs(self._run, ops, self._paths, self._shapes, self.capacity, rows)

    def _results(self, batch: Batch) -> Sequence[Tensor]:
        """The results of its pass, with a row for each read, or one row if there is none."""
        layout, ops = Layout.of(batch, self.capacity, self._lane_length), self._ops
        places, slots = ops.indices(layout.changes)
        self._paths[places] = slots
        if self.graphs and batch.size <= self.graphs.most_rows:
            tokens, graph = self.graphs.load(layout.columns, layout.reads, layout.spans)
            fill_placeholders(tokens, layout.columns[0], batch.drawn)
            return self.graphs.replay(graph, len(layout.reads))
        columns = ops.indices(layout.columns)
        fill_placeholders(ops.tensor(columns[0]), layout.columns[0], batch.drawn)
        planner = cache(partial(ops.plan, self._paths, layout.spans, is_causal=True))
        return self._run(columns, ops.indices(layout.reads), planner)
