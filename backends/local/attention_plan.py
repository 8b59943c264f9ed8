"""Which cache slots each row of a batch attends to, worked out once for all layers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from backends.local import kernels
from backends.local.attention import AttentionOptions, dense_attention
from backends.local.devices import Tuning, tuning
from backends.local.sequences import Batch

# oneDNN compiles a kernel for each shape it meets, so key counts are rounded up.
_KEY_MULTIPLE = 32


@dataclass(frozen=True)
class _Run:
    """Consecutive rows of one span. They are the last positions of `slots`."""

    rows: range
    slots: np.ndarray


@dataclass(frozen=True)
class _Block:
    """Rows that attend, under a mask, to the union of their paths."""

    rows: Tensor
    slots: Tensor
    bias: Tensor

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
    ) -> Tensor:
        keys, values = keys.index_select(1, self.slots), values.index_select(1, self.slots)
        if keys.dtype != torch.float32 and not options.softcap:
            # Scores are rounded to half precision, where a large bias in the keys would swamp
            # their differences. Softmax doesn't change when one vector is taken from every key.
            keys -= keys[:, -1:].clone()
        return dense_attention(query.index_select(1, self.rows), keys, values, self.bias, options)


class AttentionPlan:
    """Lone rows read the cache in place. The others gather it, in blocks, for `bmm`."""

    def __init__(self, batch: Batch, window: int | None, like: Tensor, has_kernel: bool) -> None:
        device, dtype = like.device, like.dtype
        limits = tuning(device)
        lone, dense = _split(batch, window, limits.block_rows, has_kernel)
        self._blocks = [_block(runs, window, device, dtype) for runs in _group(dense, limits)]
        self._lone_rows = torch.tensor([run.rows[0] for run in lone], dtype=torch.long)
        self._lone_slots = np.concatenate([run.slots for run in lone] or [np.empty(0, np.int64)])
        edges = np.cumsum([0, *(len(run.slots) for run in lone)])
        self._lone_bounds = np.stack([edges[:-1], edges[1:]], axis=1)

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
    ) -> Tensor:
        """query: (heads, rows, size); keys and values: one layer's whole cache."""
        by_row = query.transpose(0, 1)
        if not self._blocks:
            return self._attend_lone(by_row, keys, values, options)
        result = query.new_empty(*by_row.shape[:2], values.shape[2])
        for block in self._blocks:
            result[block.rows] = block.attend(query, keys, values, options)
        if len(rows := self._lone_rows):
            result[rows] = self._attend_lone(by_row[rows], keys, values, options)
        return result

    def _attend_lone(
        self, queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
    ) -> Tensor:
        paths = self._lone_slots, self._lone_bounds
        return kernels.paged_attention(
            queries, keys, values, *paths, options.scale, options.softcap
        )


def _split(
    batch: Batch, window: int | None, block_rows: int, has_kernel: bool
) -> tuple[list[_Run], list[_Run]]:
    lone: list[_Run] = []
    dense: list[_Run] = []
    first_row = 0
    for span in batch.spans:
        path = np.frombuffer(span.slots, np.int64)
        shift, end = first_row - span.start, len(path)
        first_row += end - span.start
        # The last row of a prompt takes the kernel whether or not the rest was cached. Its
        # rounding is then the same both times, and a repeated request gets the same reply.
        only_last_is_read = span.slots[-1] in batch.reads and (
            span.start == end - 1 or span.slots[-2] not in batch.reads
        )
        if has_kernel and only_last_is_read:
            end -= 1
            lone.append(_run(path, end, end + 1, shift, window))
        starts = range(span.start, end, block_rows)
        dense += [_run(path, at, min(at + block_rows, end), shift, window) for at in starts]
    return lone, dense


def _run(path: np.ndarray, start: int, end: int, shift: int, window: int | None) -> _Run:
    oldest = 0 if window is None else max(0, start + 1 - window)
    return _Run(range(start + shift, end + shift), path[oldest:end])


def _group(runs: list[_Run], limits: Tuning) -> list[list[_Run]]:
    """Joins neighbours when one block is cheaper than two, as it is for a prompt's options."""
    groups: list[list[_Run]] = []
    rows = keys = 0
    for run in runs:
        own_rows, own_keys = len(run.rows), len(run.slots)
        if groups and rows + own_rows <= limits.block_rows:
            neighbour = groups[-1][-1].slots[:own_keys]
            shared = int(np.count_nonzero(neighbour == run.slots[: len(neighbour)]))
            joined_rows, joined_keys = rows + own_rows, keys + own_keys - shared
            # Gathering a key costs about as much as multiplying it with a few dozen queries.
            apart = rows * keys + own_rows * own_keys + 32 * shared + limits.block_overhead
            if joined_rows * joined_keys <= apart:
                groups[-1].append(run)
                rows, keys = joined_rows, joined_keys
                continue
        groups.append([run])
        rows, keys = own_rows, own_keys
    return groups


def _block(
    runs: list[_Run], window: int | None, device: torch.device, dtype: torch.dtype
) -> _Block:
    slots = np.unique(np.concatenate([run.slots for run in runs]))
    rows = [row for run in runs for row in run.rows]
    width = -(-len(slots) // _KEY_MULTIPLE) * _KEY_MULTIPLE
    hidden = []
    for run in runs:
        # Each key's position on this run's path; keys that are not on it lie in the future.
        length = len(run.slots)
        positions = np.full(width, length, np.int32)
        positions[np.searchsorted(slots, run.slots)] = np.arange(length)
        ages = np.arange(length - len(run.rows), length, dtype=np.int32)[:, None] - positions
        hidden.append(ages < 0 if window is None else (ages < 0) | (ages >= window))
    bias = torch.zeros(len(rows), width, device=device, dtype=dtype)
    bias.masked_fill_(torch.from_numpy(np.concatenate(hidden)).to(device), -torch.inf)
    # Padding repeats a real slot: one that was never written could hold NaN.
    padded = np.pad(slots, (0, width - len(slots)), mode="edge")
    return _Block(torch.tensor(rows, device=device), torch.from_numpy(padded).to(device), bias)
