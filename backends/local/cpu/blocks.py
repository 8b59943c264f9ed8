"""What the kernels are built from: one block of a matrix product, and functions of a strip."""

from typing import Any

from backends.local.cpu.compiling import part
from backends.local.cpu.simd import (
    WIDTH,
    at,
    dot,
    fma,
    if_less,
    load,
    prefetch,
    prefetch_once,
    shifted_left,
    splat,
    store,
)

Pointer = Any
Strip = Any

LOG2_E = 1.4426950408889634
ROWS = 8
BLOCK = ROWS * WIDTH


@part
def multiply(
    left: Pointer,
    starts: Pointer,
    step: int,
    right: Pointer,
    depth: int,
    result: Pointer,
    ahead: Pointer,
    pace: int,
    is_streamed: bool,
    rows: int,
    lanes: int,
) -> None:
    """ROWS rows of `depth` words, times `depth` strips of words, gives ROWS strips.

    Row r begins at the element `starts[r]` of `left`, and its words lie `step` words apart. At
    each depth, `pace` more bytes from `ahead` on are fetched for a later block, which is the
    only one to read them if `is_streamed`.

    Only the first `rows` and `lanes` are kept. Both are constants, so the compiler drops the rest.
    """
    r0, r1 = at(left, starts[0]), at(left, starts[1])
    r2, r3 = at(left, starts[2]), at(left, starts[3])
    r4, r5 = at(left, starts[4]), at(left, starts[5])
    r6, r7 = at(left, starts[6]), at(left, starts[7])
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = splat(0)
    for k in range(depth):
        if is_streamed:
            prefetch_once(ahead, k * pace)
            prefetch_once(ahead, k * pace + 2 * WIDTH)
        elif pace:
            prefetch(ahead, k * pace)
            prefetch(ahead, k * pace + 2 * WIDTH)
        words, i = load(right, k * WIDTH, WIDTH), k * step
        s0, s1 = dot(s0, r0, i, words), dot(s1, r1, i, words)
        s2, s3 = dot(s2, r2, i, words), dot(s3, r3, i, words)
        s4, s5 = dot(s4, r4, i, words), dot(s5, r5, i, words)
        s6, s7 = dot(s6, r6, i, words), dot(s7, r7, i, words)
    sums = s0, s1, s2, s3, s4, s5, s6, s7
    for row in range(rows):
        store(result, row * WIDTH, lanes, sums[row])


@part
def larger(first: Strip, second: Strip) -> Strip:
    """A NaN in the first comes through."""
    return if_less(first, second, second, first)


@part
def exp(x: Strip) -> Strip:
    """Within 3e-7 of the value, and exactly 0 from -88 down."""
    x = larger(if_less(splat(88), x, splat(88), x), splat(-88))
    # Adding 1.5 * 2**23 rounds to a whole number, which then stands in the lowest bits.
    magic = splat(1.5 * 2**23 + 127)
    biased = fma(x, splat(LOG2_E), magic)
    whole = biased - magic
    rest = fma(whole, splat(2.12194440e-4), fma(whole, splat(-0.693359375), x))
    series = fma(fma(rest, splat(1 / 720), splat(1 / 120)), rest, splat(1 / 24))
    series = fma(fma(series, rest, splat(1 / 6)), rest, splat(1 / 2))
    return fma(fma(series, rest, splat(1)), rest, splat(1)) * shifted_left(biased, 23)


@part
def rough_exp2(x: Strip) -> Strip:
    """For x up to 0. Within 1.1e-4 of the value, which is 40 times finer than bfloat16."""
    x = larger(x, splat(-127))
    magic = splat(1.5 * 2**23 + 127)
    biased = x + magic
    rest = x - (biased - magic)
    series = fma(fma(rest, splat(0.05500893), splat(0.24221097)), rest, splat(0.6932829))
    return fma(series, rest, splat(1)) * shifted_left(biased, 23)


@part
def gelu(x: Strip, is_rough: bool) -> Strip:
    """Within 6e-7 of the value, but for the power's own error.

    The polynomial is a minimax fit to log2 of the normal distribution's tail beyond `size`.
    """
    size = larger(x, splat(0) - x)
    series = fma(
        fma(size, splat(-0.000487612555), splat(0.00719428518)), size, splat(-0.0521314583)
    )
    series = fma(fma(series, size, splat(-0.459620259)), size, splat(-1.1509822))
    series = fma(series, size, splat(-1.0000051))
    tail = rough_exp2(series) if is_rough else exp(series * splat(1 / LOG2_E))
    return fma(splat(0) - size, tail, larger(x, splat(0)))
