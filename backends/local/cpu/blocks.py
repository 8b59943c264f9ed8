"""What the kernels are built from: one block of a matrix product, and functions of a strip."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba

from backends.local.cpu.simd import (
    WIDTH,
    at,
    dot,
    fma,
    if_less,
    load,
    prefetch,
    shifted_left,
    splat,
    store,
)

Function = TypeVar("Function", bound=Callable[..., Any])
Pointer = Any
Strip = Any

ROWS = 8
BLOCK = ROWS * WIDTH

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def part(function: Function) -> Function:
    """Compiled into the kernels that call it."""
    return cast(
        Function, numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
    )


def body(function: Function) -> Function:
    """The same, but left a function of its own, so that its loops get all the registers."""
    return cast(Function, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def kernel(function: Function) -> Function:
    """Called from Python. Its `prange` runs on the OpenMP team that torch uses."""
    compiled = numba.njit(function, parallel=True, nogil=True, **_OPTIONS)
    with suppress(RuntimeError):  # There may be no folder to write to.
        compiled.enable_caching()
    return cast(Function, compiled)


@body
def multiply(
    left: Pointer,
    starts: Pointer,
    step: int,
    right: Pointer,
    depth: int,
    result: Pointer,
    ahead: Pointer,
    pace: int,
) -> None:
    """ROWS rows of `depth` words, times `depth` strips of words, gives ROWS strips.

    Row r begins at the element `starts[r]` of `left`, and its words lie `step` words apart. At
    each depth, `pace` more bytes from `ahead` on are fetched for a later block.
    """
    r0, r1 = at(left, starts[0]), at(left, starts[1])
    r2, r3 = at(left, starts[2]), at(left, starts[3])
    r4, r5 = at(left, starts[4]), at(left, starts[5])
    r6, r7 = at(left, starts[6]), at(left, starts[7])
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = splat(0)
    for k in range(depth):
        prefetch(ahead, k * pace)
        if WIDTH > 16:
            prefetch(ahead, k * pace + 64)
        words, i = load(right, k * WIDTH, WIDTH), k * step
        s0, s1 = dot(s0, r0, i, words), dot(s1, r1, i, words)
        s2, s3 = dot(s2, r2, i, words), dot(s3, r3, i, words)
        s4, s5 = dot(s4, r4, i, words), dot(s5, r5, i, words)
        s6, s7 = dot(s6, r6, i, words), dot(s7, r7, i, words)
    sums = s0, s1, s2, s3, s4, s5, s6, s7
    for row in range(ROWS):
        store(result, row * WIDTH, WIDTH, sums[row])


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
    biased = fma(x, splat(1.4426950408889634), magic)
    whole = biased - magic
    rest = fma(whole, splat(2.12194440e-4), fma(whole, splat(-0.693359375), x))
    series = fma(fma(rest, splat(1 / 720), splat(1 / 120)), rest, splat(1 / 24))
    series = fma(fma(series, rest, splat(1 / 6)), rest, splat(1 / 2))
    return fma(fma(series, rest, splat(1)), rest, splat(1)) * shifted_left(biased, 23)


@part
def gelu(x: Strip) -> Strip:
    """With erfc by formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7."""
    size = larger(x, splat(0) - x)
    t = splat(1) / fma(size, splat(0.3275911 / 2**0.5), splat(1))
    series = fma(fma(t, splat(1.061405429), splat(-1.453152027)), t, splat(1.421413741))
    series = fma(fma(series, t, splat(-0.284496736)), t, splat(0.254829592)) * t
    return larger(x, splat(0)) - size * splat(0.5) * series * exp(x * x * splat(-0.5))
