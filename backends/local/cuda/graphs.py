"""CUDA graphs for the passes whose kernels take less time to run than to launch.

Attention reads its work from a table, so one graph serves any batch up to its size: decoding,
drafts, forced tokens and short prompts alike.
"""

import threading
import warnings
from bisect import bisect_left
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from backends.local.cuda.ops import CudaOps
from backends.local.cuda.tasks import (
    MOST_NARROW_QUERIES,
    NARROW_WIDTH,
    TASK_FIELDS,
    Tiling,
    cut_tasks,
    is_wide,
)
from backends.local.ops import HeadShape, Pass, Plan
from backends.local.sequences import MOST_READS, MOST_RUNNING
from backends.local.tiles import Spans, spans_of

# From 64 on, a batch is padded by a quarter at most.
_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, *(n << shift for shift in range(4, 9) for n in (4, 5, 6, 7)))
_SIZES += (2048,)
# torch allows a process one capture at a time, and each GPU has a thread.
_CAPTURING = threading.Lock()


class _WaitError(Exception):
    pass


@dataclass(frozen=True)
class _Table:
    """Where one table of tasks lies among a graph's inputs."""

    shape: HeadShape
    tiling: Tiling
    is_wide: bool
    place: slice


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    size: int
    has_wide: bool
    tables: list[_Table]


class Graphs:
    """Each size has a graph for batches with prompts, and a shorter one for batches without."""

    def __init__(
        self,
        run: Pass,
        ops: CudaOps,
        paths: Tensor,
        shapes: Collection[HeadShape],
        spare_slot: int,
        most_rows: int,
    ) -> None:
        """Captures them all, up to the size at which the pass starts to wait for the GPU."""
        self._run, self._ops, self._paths = run, ops, paths
        self._shapes, self._spare_slot = shapes, spare_slot
        sizes = [size for size in _SIZES if size <= most_rows]
        narrow_rows = MOST_NARROW_QUERIES // max(shape.group for shape in shapes)
        kinds = [(size, True) for size in sizes if size > narrow_rows]
        kinds += [(size, False) for size in sizes if size <= MOST_RUNNING]
        # One buffer has a step's columns, reads and tasks, so that one copy fills it.
        words = max(self._tables(*kind)[-1].place.stop for kind in kinds)
        self._inputs = torch.zeros(words, dtype=torch.int64, device=ops.device)
        self._outputs: list[Tensor] = []
        # cuBLAS has a workspace for each stream, which torch frees with any graph that used it.
        # So these graphs have a stream to themselves, and none of them goes before the others.
        self._stream, self._pool = torch.cuda.Stream(ops.device), torch.cuda.graph_pool_handle()
        # The largest goes first, and the others fit into the memory that it has used.
        self._graphs: dict[tuple[int, bool], _Graph] = {}
        for kind in sorted(kinds, reverse=True):
            try:
                self._graphs[kind] = self._capture(*kind)
            except _WaitError:  # On most GPUs, torch's product for many experts waits.
                if self._graphs or kind == (1, False):
                    raise
        self.most_rows = max(self._graphs)[0]

    def load(self, columns: np.ndarray, reads: np.ndarray, spans: Spans) -> tuple[Tensor, _Graph]:
        """Uploads a batch. Returns its tokens on the device, and what to give `replay`."""
        size = _SIZES[bisect_left(_SIZES, columns.shape[1])]
        has_wide = size > MOST_RUNNING or any(is_wide(spans, each).any() for each in self._shapes)
        graph = self._graphs[size, has_wide]
        self._upload(graph, columns, reads, spans)
        return self._inputs[:size], graph

    def replay(self, graph: _Graph, reads: int) -> list[Tensor]:
        """The pass's results, which hold until the next one."""
        graph.graph.replay()
        return [output[:reads] for output in self._outputs]

    def _tables(self, size: int, has_wide: bool) -> list[_Table]:
        """Each has room for the most tasks that a batch of that size can need."""
        tables: list[_Table] = []
        start, spans = 4 * size, min(size, MOST_RUNNING + 1)
        for shape in self._shapes:
            (narrow, wide), queries = self._ops.tilings(shape), size * shape.group
            counts = {False: (narrow, queries // NARROW_WIDTH + spans)}
            if has_wide:
                counts[True] = (
                    wide,
                    queries // wide.width + min(spans, queries // MOST_NARROW_QUERIES),
                )
            for kind, (tiling, tiles) in counts.items():
                end = start + (tiles + tiling.most_parts) * (TASK_FIELDS + shape.key_heads)
                tables.append(_Table(shape, tiling, kind, slice(start, end)))
                start = end
        return tables

    def _upload(self, graph: _Graph, columns: np.ndarray, reads: np.ndarray, spans: Spans) -> None:
        """The spare rows are a span that sees no key, and write to the cache's extra slot."""
        size, rows = graph.size, columns.shape[1]
        numbers = np.zeros(graph.tables[-1].place.stop, np.int64)
        numbers[2 * size : 3 * size] = self._spare_slot
        numbers[: 3 * size].reshape(3, size)[:, :rows] = columns
        numbers[3 * size : 3 * size + len(reads)] = reads
        if rows < size:
            spans = np.vstack([spans, [rows, size - rows, 0, 0]])
        for table in graph.tables:
            own = spans[is_wide(spans, table.shape) == table.is_wide] if graph.has_wide else spans
            if len(own):
                tasks = cut_tasks(own, table.shape, table.tiling, is_causal=True)
                numbers[table.place][: tasks.size] = tasks.ravel()
        self._inputs[: len(numbers)].copy_(
            torch.from_numpy(numbers).pin_memory(), non_blocking=True
        )

    def _capture(self, size: int, has_wide: bool) -> _Graph:
        graph = _Graph(torch.cuda.CUDAGraph(), size, has_wide, self._tables(size, has_wide))
        self._upload(graph, np.empty((3, 0)), np.empty(0), spans_of([], []))
        columns = self._inputs[: 3 * size].view(3, size)
        reads = self._inputs[3 * size :][: min(size, MOST_READS)]
        plans = {shape: Plan(self._paths, []) for shape in self._shapes}
        for table in graph.tables:
            tasks = self._inputs[table.place].view(-1, TASK_FIELDS + table.shape.key_heads)
            plans[table.shape].tiles.append((table.tiling, tasks))

        # First allocations can't be captured, and nor can a wait. This run finds both, since a
        # capture that fails may leave the process's CUDA state broken.
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream), _refusing_waits():
                results = self._run(columns, reads, plans.__getitem__)
        finally:
            main.wait_stream(self._stream)
        self._outputs = self._outputs or [torch.empty_like(each) for each in results]
        del results
        # Another GPU's thread may be using CUDA meanwhile.
        with _CAPTURING, torch.cuda.graph(graph.graph, self._pool, self._stream, "thread_local"):
            results = self._run(columns, reads, plans.__getitem__)
            for output, result in zip(self._outputs, results, strict=True):
                output[: len(result)] = result
        graph.graph.replay()  # The first replay is slow.
        return graph


@contextmanager
def _refusing_waits() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # It says that it may miss some.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing CUDA operation" in str(error):
            raise _WaitError("its layers wait for the GPU") from None
        raise
    finally:
        torch.cuda.set_sync_debug_mode("default")
