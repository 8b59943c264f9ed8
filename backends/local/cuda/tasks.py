"""Cuts a batch's attention into tasks that keep a whole GPU busy. It holds no tensors.

Spans with few queries, such as decode steps, take narrow tiles, and prompts take wide ones. A tile
that sees many more keys than the others is split by its keys, so that one long context doesn't
hold up everyone's step.
"""

from dataclasses import dataclass

import numpy as np

from backends.local.ops import HeadShape
from backends.local.tiles import FIRST, LENGTH, QUERIES, SHIFT, Spans, cut_tiles, ranges

TASK_FIELDS = 7
"""A tile's columns, the number of the part and the count of parts. A counter for each key head
follows them."""

NARROW_WIDTH = 16
MOST_NARROW_QUERIES = 2 * NARROW_WIDTH


@dataclass(frozen=True)
class Gpu:
    processors: int
    shared_bytes: int
    """The most shared memory that one program may use."""


@dataclass(frozen=True)
class Tiling:
    """One variant of the attention kernel."""

    width: int
    block: int
    """How many keys it reads at a time."""
    warps: int
    stages: int
    fewest_keys: int
    """In a part of a split tile. Below that, joining the parts costs more than it saves."""
    most_parts: int
    """Of all the split tiles together."""


def padded_size(shape: HeadShape) -> int:
    return max(16, 1 << (max(shape.key_size, shape.value_size) - 1).bit_length())


def tilings(shape: HeadShape, gpu: Gpu) -> tuple[Tiling, Tiling]:
    """The narrow tiling and the wide one, as large as shared memory and registers allow."""
    size = padded_size(shape)
    row_bytes = size * shape.dtype.itemsize
    # In float32 the products run without tensor cores, and every operand takes registers.
    is_half = shape.dtype.itemsize == 2

    def fitted(width: int, block: int, stages: int) -> tuple[int, int, int]:
        def shared_bytes() -> int:
            buffers = 2 if stages > 3 else 1
            return (width + 2 * buffers * block) * row_bytes + 4 * width * block + 4096

        while shared_bytes() > gpu.shared_bytes and (block > 16 or stages > 1 or width > 16):
            if block > 32 or (block > 16 and stages == 1 and width <= 32):
                block //= 2
            elif stages > 1:
                stages = 1
            else:
                width //= 2
        return width, block, stages

    def parts(programs_each: int) -> int:
        return max(2, gpu.processors * programs_each // shape.key_heads)

    _, block, stages = fitted(NARROW_WIDTH, 64 if is_half and size <= 128 else 32, 5)
    narrow = Tiling(NARROW_WIDTH, block, 4, stages, 128, parts(4))
    widest = max(16, min(128, 2**14 // size) if is_half else min(32, 2**12 // size))
    width, block, stages = fitted(widest, 64 if is_half and size <= 128 else 32, 5)
    return narrow, Tiling(width, block, 8 if width * size >= 2**14 else 4, stages, 512, parts(2))


def is_wide(spans: Spans, shape: HeadShape) -> np.ndarray:
    """For each span, whether it takes wide tiles."""
    return np.asarray(spans[:, 1] * shape.group > MOST_NARROW_QUERIES)


def cut_tasks(spans: Spans, shape: HeadShape, tiling: Tiling, *, is_causal: bool) -> np.ndarray:
    """The table of tasks, with those that see the most keys first. So the split ones come first."""
    tiles = cut_tiles(spans, shape.group, tiling.width)
    keys = tiles[:, LENGTH]
    if is_causal:
        last_rows = (tiles[:, FIRST] + tiles[:, QUERIES] - 1) // shape.group
        keys = np.maximum(last_rows + tiles[:, SHIFT] + 1, 0)
    order = np.argsort(-keys, kind="stable")
    share = max(tiling.fewest_keys, -(-keys.sum() // tiling.most_parts))
    parts = np.maximum(keys[order] // share, 1)
    tasks = np.zeros((parts.sum(), TASK_FIELDS + shape.key_heads), np.int64)
    tasks[:, : SHIFT + 1] = tiles[order.repeat(parts)]
    tasks[:, SHIFT + 1] = ranges(np.zeros_like(parts), parts)
    tasks[:, SHIFT + 2] = parts.repeat(parts)
    return tasks
