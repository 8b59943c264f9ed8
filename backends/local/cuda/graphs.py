"""CUDA graphs for small batches, whose kernels take less time to run than to launch.

Attention reads its work from a table, so one graph serves any batch up to its size: decoding,
drafts, forced tokens and short prompts alike.
"""

import threading
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from backends.local.ops import Logits, Plan, Tile, cut_tiles
from backends.local.runners.layout import Layout

DECODE_WIDTH = 16
SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_MOST_SLOTS = 2**22
# torch allows a process one capture at a time, and each GPU has a thread.
_CAPTURING = threading.Lock()
_TILE_FIELDS = len(Tile._fields)


class Graphs:
    """Each is captured when its size is first needed."""

    def __init__(self, logits: Logits, group: int, capacity: int, device: torch.device) -> None:
        self._logits, self._group, self._spare_slot = logits, group, capacity
        self._tiles_a_row = -(-group // DECODE_WIDTH)
        # One buffer for a step's columns, reads, tiles and slots, so that one copy fills it.
        self._inputs = torch.zeros(_MOST_SLOTS, dtype=torch.int64, device=device)
        self._replays: dict[int, Callable[[], Tensor]] = {}
        self._pool: tuple[int, int] | None = None

    def takes(self, layout: Layout) -> bool:
        room = _MOST_SLOTS - self._bounds(SIZES[-1])[-1] - SIZES[-1]
        return layout.columns.shape[1] <= SIZES[-1] and len(layout.slots) <= room

    def run(self, layout: Layout) -> Tensor:
        """The result holds until the next call. Its first rows are the layout's reads."""
        size = next(size for size in SIZES if size >= layout.columns.shape[1])
        numbers = torch.from_numpy(self._padded(layout, size))
        self._inputs[: len(numbers)].copy_(numbers, non_blocking=True)
        if size not in self._replays:
            columns, reads, tiles, slots = self._inputs.tensor_split(self._bounds(size))
            plan = Plan(slots, tiles.view(-1, _TILE_FIELDS), DECODE_WIDTH)
            self._replays[size] = self.capture(
                partial(self._logits, columns.view(3, -1), reads, plan)
            )
        return self._replays[size]()

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        # Compiling and first allocations can't be captured. Running a pass twice does no harm.
        side, main = self._side_stream, torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            work()
        main.wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # Another GPU's thread may be using CUDA meanwhile.
        with _CAPTURING, torch.cuda.graph(graph, self._pool, side, "thread_local"):  # type: ignore[arg-type]
            result = work()
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        """torch's default for captures belongs to whichever GPU captured first."""
        return torch.cuda.Stream(self._inputs.device)

    def _bounds(self, size: int) -> list[int]:
        return [3 * size, 4 * size, (4 + _TILE_FIELDS * self._tiles_a_row) * size]

    def _padded(self, layout: Layout, size: int) -> np.ndarray:
        """A spare row is a sequence of one token, in the cache's extra slot."""
        spare = size - layout.columns.shape[1]
        columns = np.hstack([layout.columns, np.tile([[0], [0], [self._spare_slot]], spare)])
        tiles = np.array(cut_tiles([*layout.spans, *[(1, 1)] * spare], self._group, DECODE_WIDTH))
        head = np.zeros(self._bounds(size)[-1], np.int64)
        for start, part in zip(
            [0, *self._bounds(size)], (columns, layout.reads, tiles), strict=False
        ):
            head[start : start + part.size] = part.ravel()
        return np.concatenate([head, layout.slots, np.full(spare, self._spare_slot)])
