"""The Triton kernel for attention straight from the cache's slots. `tasks.py` plans its work."""

import triton
import triton.language as tl

from backends.local.cuda.tasks import TASK_FIELDS

_FIELDS = tl.constexpr(TASK_FIELDS)
_LOG2_E = tl.constexpr(1.4426950408889634)


# A kernel that is specialised on a number or an address would be compiled again while serving.
@triton.jit(
    do_not_specialize=["behind", "ahead"], do_not_specialize_on_alignment=["slots", "tasks"]
)
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    tasks: tl.tensor,
    result: tl.tensor,
    sums: tl.tensor,
    norms: tl.tensor,
    behind: tl.int32,
    ahead: tl.int32,
    scale: tl.float32,
    softcap: tl.constexpr,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    value_size: tl.constexpr,
    padded_size: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """One task on one key head: a tile of queries over one part of its keys.

    If a tile has several parts, each leaves its weighted values in `sums`, and its peak score and
    total weight in `norms`. Whichever finishes last joins them, always in the same order.
    """
    # Neighbouring programs read neighbouring bytes of the same slots.
    number, head = tl.program_id(0) // key_heads, tl.program_id(0) % key_heads
    task = tasks + number * (_FIELDS + key_heads)
    first, count, path = _field(task, 0), _field(task, 1), slots + tl.load(task + 2)
    length, shift, part, parts = _field(task, 3), _field(task, 4), _field(task, 5), _field(task, 6)
    if count == 0:
        return
    group: tl.constexpr = heads // key_heads
    lanes, columns = tl.arange(0, width), tl.arange(0, padded_size)
    query, is_real = first + lanes, lanes < count
    position = query // group + shift
    place = (query // group * heads + head * group + query % group).to(tl.int64)
    own = tl.load(
        queries + place[:, None] * size + columns, is_real[:, None] & (columns < size), other=0.0
    )

    earliest, latest = first // group + shift, (first + count - 1) // group + shift
    low = tl.maximum(earliest - behind, 0)
    high = tl.maximum(tl.minimum(latest + ahead + 1, length), low)
    share = tl.cdiv(tl.cdiv(high - low, parts), block) * block
    low += part * share
    high = tl.minimum(high, low + share)
    seen_by_all = latest - behind, tl.minimum(earliest + ahead + 1, high)
    peak, total = tl.full([width], -1e30, tl.float32), tl.zeros([width], tl.float32)
    mixed = tl.zeros([width, padded_size], tl.float32)
    for start in range(low, high, block):
        key = start + tl.arange(0, block)
        # Past the end it reads the last key again, since other slots may hold NaN.
        rows = tl.load(path + tl.minimum(key, high - 1)) * key_heads + head
        scores = tl.dot(own, tl.trans(_gather(keys, rows, size, columns)), input_precision="ieee")
        if softcap > 0:
            capped = softcap - 2 * softcap / (tl.exp(scores * (2 * scale / softcap)) + 1)
            scores = capped * _LOG2_E
        else:
            scores *= scale * _LOG2_E
        if (start < seen_by_all[0]) | (start + block > seen_by_all[1]):
            distance = position[:, None] - key
            is_seen = (key < high) & (distance <= behind) & (distance >= -ahead)
            scores = tl.where(is_seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        factor, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        some_values = _gather(values, rows, value_size, columns)
        mixed = tl.dot(
            weights.to(some_values.dtype),
            some_values,
            mixed * factor[:, None],
            input_precision="ieee",
        )
        peak, total = new_peak, total * factor + tl.sum(weights, 1)

    targets = result + place[:, None] * value_size + columns
    is_kept = is_real[:, None] & (columns < value_size)
    if parts == 1:
        _store_mean(targets, mixed, total, is_kept)
    else:
        cells = (number * key_heads + head) * width + lanes
        tl.store(sums + cells[:, None] * padded_size + columns, mixed, is_real[:, None])
        tl.store(norms + 2 * cells, peak, is_real)
        tl.store(norms + 2 * cells + 1, total, is_real)
        tl.debug_barrier()
        # The counter lies in the tile's first task. Each layer adds `parts` to it.
        counter = task - part * (_FIELDS + key_heads) + _FIELDS + head
        if tl.atomic_add(counter, 1, sem="acq_rel").to(tl.int32) % parts == parts - 1:
            stride: tl.constexpr = key_heads * width
            _join(targets, is_kept, is_real, sums, norms, cells - part * stride, stride, parts)


@triton.jit
def _field(task: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return tl.load(task + index).to(tl.int32)


@triton.jit
def _gather(cache: tl.tensor, rows: tl.tensor, size: tl.constexpr, columns: tl.tensor) -> tl.tensor:
    sources = cache + rows[:, None] * size + columns
    if size == columns.shape[0]:
        vectors = tl.load(sources)
    else:
        vectors = tl.load(sources, (columns < size)[None, :], other=0.0)
    return vectors


@triton.jit
def _store_mean(targets: tl.tensor, mixed: tl.tensor, total: tl.tensor, is_kept: tl.tensor) -> None:
    """A query that sees no key, as in a graph's spare rows, gets zeros."""
    mean = mixed * (1 / tl.maximum(total, 1e-30))[:, None]
    tl.store(targets, mean.to(targets.dtype.element_ty), is_kept)


@triton.jit
def _join(
    targets: tl.tensor,
    is_kept: tl.tensor,
    is_real: tl.tensor,
    sums: tl.tensor,
    norms: tl.tensor,
    first_cells: tl.tensor,
    stride: tl.constexpr,
    parts: tl.tensor,
) -> None:
    """Other processors wrote the parts, so the loads go past this one's cache."""
    width: tl.constexpr = targets.shape[0]
    size: tl.constexpr = targets.shape[1]
    peak, total = tl.full([width], -1e30, tl.float32), tl.zeros([width], tl.float32)
    mixed = tl.zeros([width, size], tl.float32)
    for part in tl.range(parts, num_stages=1, loop_unroll_factor=4 if width <= 16 else 1):
        cells = first_cells + part * stride
        its_peak = tl.load(norms + 2 * cells, is_real, other=0.0, cache_modifier=".cg")
        its_total = tl.load(norms + 2 * cells + 1, is_real, other=0.0, cache_modifier=".cg")
        sources = sums + cells[:, None] * size + tl.arange(0, size)
        its_sums = tl.load(sources, is_real[:, None], other=0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, its_peak)
        factor, weight = tl.exp2(peak - new_peak), tl.exp2(its_peak - new_peak)
        mixed = mixed * factor[:, None] + its_sums * weight[:, None]
        peak, total = new_peak, total * factor + its_total * weight
    _store_mean(targets, mixed, total, is_kept)
