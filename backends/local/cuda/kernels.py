"""Triton kernels. `ops.py` says what their arrays hold."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["places"])
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    tiles: tl.tensor,
    result: tl.tensor,
    totals: tl.tensor,
    places: tl.int32,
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
    splits: tl.constexpr,
) -> None:
    """One tile of queries, on one key head, over one of `splits` parts of its keys.

    With several parts, each leaves its own mean in `result` and its log-sum in `totals`.
    """
    tile, head, split = tiles + tl.program_id(0) * 5, tl.program_id(1), tl.program_id(2)
    first, count, path = tl.load(tile), tl.load(tile + 1), slots + tl.load(tile + 2)
    length, shift = tl.load(tile + 3), tl.load(tile + 4)
    group: tl.constexpr = heads // key_heads
    lanes, columns = tl.arange(0, width), tl.arange(0, padded_size)
    query, is_real = first + lanes, lanes < count
    position = query // group + shift
    place = query // group * heads + head * group + query % group
    own = tl.load(
        queries + place[:, None] * size + columns, is_real[:, None] & (columns < size), other=0.0
    )

    low = tl.maximum(first // group + shift - behind, 0)
    high = tl.minimum((first + count - 1) // group + shift + ahead + 1, length)
    share = tl.cdiv(tl.cdiv(high - low, splits), block) * block
    low += split * share
    high = tl.minimum(high, low + share)
    peak, total = tl.full([width], -1e30, tl.float32), tl.zeros([width], tl.float32)
    mixed = tl.zeros([width, padded_size], tl.float32)
    for start in range(low, high, block):
        key = start + tl.arange(0, block)
        exists = (key < high)[:, None]
        rows = (tl.load(path + key, key < high, other=0) * key_heads + head)[:, None]
        some_keys = tl.load(keys + rows * size + columns, exists & (columns < size), other=0.0)
        scores = tl.dot(own, tl.trans(some_keys), input_precision="ieee") * scale
        if softcap > 0:
            scores = softcap - 2 * softcap / (tl.exp(scores * (2 / softcap)) + 1)
        distance = position[:, None] - key
        is_seen = (key < high) & (distance <= behind) & (distance >= -ahead)
        scores = tl.where(is_seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        factor, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        some_values = tl.load(
            values + rows * value_size + columns, exists & (columns < value_size), other=0.0
        )
        weighted = tl.dot(weights.to(some_values.dtype), some_values, input_precision="ieee")
        mixed = mixed * factor[:, None] + weighted
        peak, total = new_peak, total * factor + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)  # A part may hold no key that the query sees.
    place += split * places
    if splits > 1:
        tl.store(totals + place, peak + tl.log(total), is_real)
    means = (mixed / total[:, None]).to(result.dtype.element_ty)
    is_kept = is_real[:, None] & (columns < value_size)
    tl.store(result + place[:, None] * value_size + columns, means, is_kept)


@triton.jit(do_not_specialize=["places"])
def join(
    parts: tl.tensor,
    totals: tl.tensor,
    result: tl.tensor,
    places: tl.int32,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    """One query's means over the parts of its keys, weighted into one."""
    place, columns = tl.program_id(0), tl.arange(0, padded_size)
    rows = tl.arange(0, splits) * places + place
    logs = tl.load(totals + rows)
    weights = tl.exp(logs - tl.max(logs, 0))
    means = tl.load(parts + rows[:, None] * size + columns, (columns < size)[None, :], other=0.0)
    mean = tl.sum(means * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(result + place * size + columns, mean.to(result.dtype.element_ty), columns < size)


@triton.jit
def rotate(
    projected: tl.tensor,
    angles: tl.tensor,
    scales: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    writes: tl.tensor,
    epsilon: tl.float32,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    half: tl.constexpr,
    padded_half: tl.constexpr,
) -> None:
    """One head of one row: a query's, a key's or a value's."""
    row, head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, padded_half)
    size, is_real = 2 * half, columns < half
    source = projected + (row * (heads + 2 * key_heads) + head) * size + columns
    one = tl.load(source, is_real, other=0.0).to(tl.float32)
    other = tl.load(source + half, is_real, other=0.0).to(tl.float32)
    if head < heads + key_heads:
        if scales is not None:
            factor = tl.rsqrt(tl.sum(one * one + other * other, 0) / size + epsilon)
            scale = scales + (head >= heads).to(tl.int32) * size + columns
            one *= factor * tl.load(scale, is_real).to(tl.float32)
            other *= factor * tl.load(scale + half, is_real).to(tl.float32)
        angle = angles + row * size + columns
        cosine, sine = tl.load(angle, is_real), tl.load(angle + half, is_real)
        one, other = one * cosine - other * sine, other * cosine + one * sine

    place = tl.load(writes + row) * key_heads + head - heads
    if head < heads:
        target = queries + (row * heads + head) * size
    elif head < heads + key_heads:
        target = keys + place * size
    else:
        target = values + (place - key_heads) * size
    tl.store(target + columns, one.to(keys.dtype.element_ty), is_real)
    tl.store(target + half + columns, other.to(keys.dtype.element_ty), is_real)
