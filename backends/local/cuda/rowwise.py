"""Triton kernels that work on each row of a batch alone. `Ops` says what their arrays hold."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize_on_alignment=["writes"])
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
    block: tl.constexpr,
) -> None:
    """A block of one row's heads, which are its queries, then its keys, then its values."""
    row, size = tl.program_id(0).to(tl.int64), 2 * half
    head = (tl.program_id(1) * block + tl.arange(0, block))[:, None]
    columns = tl.arange(0, padded_half)[None, :]
    is_query, is_value = head < heads, head >= heads + key_heads
    is_real = (head < heads + 2 * key_heads) & (columns < half)
    source = projected + (row * (heads + 2 * key_heads) + head) * size + columns
    raw_one = tl.load(source, is_real, other=0.0).to(tl.float32)
    raw_other = tl.load(source + half, is_real, other=0.0).to(tl.float32)
    one, other = raw_one, raw_other
    if scales is not None:
        factor = tl.rsqrt(tl.sum(one * one + other * other, 1) / size + epsilon)[:, None]
        scale = scales + tl.where(is_query, 0, size) + columns
        one *= factor * tl.load(scale, is_real, other=0.0).to(tl.float32)
        other *= factor * tl.load(scale + half, is_real, other=0.0).to(tl.float32)
    angle = angles + row * size + columns
    cosine, sine = tl.load(angle, columns < half), tl.load(angle + half, columns < half)
    first = tl.where(is_value, raw_one, one * cosine - other * sine).to(keys.dtype.element_ty)
    second = tl.where(is_value, raw_other, other * cosine + one * sine).to(keys.dtype.element_ty)

    target = queries + (row * heads + head) * size + columns
    _store_halves(target, first, second, half, is_real & is_query)
    cell = (tl.load(writes + row) * key_heads + head - heads) * size + columns
    _store_halves(keys + cell, first, second, half, is_real & ~is_query & ~is_value)
    _store_halves(values + cell - key_heads * size, first, second, half, is_real & is_value)


@triton.jit
def _store_halves(
    target: tl.tensor, first: tl.tensor, second: tl.tensor, half: tl.constexpr, mask: tl.tensor
) -> None:
    tl.store(target, first, mask)
    tl.store(target + half, second, mask)


@triton.jit
def gate(product: tl.tensor, result: tl.tensor, width: tl.constexpr, block: tl.constexpr) -> None:
    """A block of one row: SiLU of the product's first half, times its second half."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    source, is_real = product + row * 2 * width + columns, columns < width
    first = tl.load(source, is_real, other=0.0).to(tl.float32)
    second = tl.load(source + width, is_real, other=0.0).to(tl.float32)
    gated = first * tl.sigmoid(first) * second
    tl.store(result + row * width + columns, gated.to(result.dtype.element_ty), is_real)
