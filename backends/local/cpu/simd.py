"""Vector instructions for numba, which has none of its own.

A strip is WIDTH float32 values in registers. Memory is reached through pointers, to float32 or to
bfloat16, which numba knows as uint16. A word is 32 bits of either: one float32, or two bfloat16.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = (numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(",")
WIDTH = 32 if "+avx512f" in _FEATURES else 8
"""Eight strips must fit in the registers with room to spare."""

_FLOAT, _INT, _INDEX = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(_FLOAT, WIDTH), ir.VectorType(_INT, WIDTH)
_HALVES = ir.VectorType(ir.IntType(16), WIDTH)


class _Strip(types.Type):
    def __init__(self) -> None:
        super().__init__("strip")


@register_model(_Strip)
class _StripModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


STRIP = _Strip()


def _instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function that writes LLVM IR callable from kernels. None stands for any pointer."""

    def define(write: Callable[..., Any]) -> Any:
        def typed(*given: Any) -> Any:
            kinds = [wanted or kind for wanted, kind in zip(parameters, given, strict=True)]
            return result(*kinds), lambda _, builder, __, values: write(builder, *values)

        # numba reads an intrinsic's arity from its signature.
        arities = (
            lambda context, a: typed(a),
            lambda context, a, b: typed(a, b),
            lambda context, a, b, c: typed(a, b, c),
            lambda context, a, b, c, d: typed(a, b, c, d),
        )
        return intrinsic(arities[len(parameters) - 1])

    return define


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _lanes(values: Any) -> Any:
    return ir.Constant(ir.VectorType(_INT, len(values)), list(values))


def _each(number: int) -> Any:
    return _lanes([number] * WIDTH)


def _repeated(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, WIDTH)(None), scalar, _INT(0))
    return builder.shuffle_vector(vector, vector, _each(0))


def _is_half(place: Any) -> bool:
    return bool(place.type.pointee != _FLOAT)


def _masked(builder: Any, place: Any, index: Any, count: Any, kind: Any, value: Any = None) -> Any:
    """Loads or stores the first `count` lanes. The rest load as 0."""
    address = builder.bitcast(builder.gep(place, [index]), kind.as_pointer())
    mask = builder.icmp_signed("<", _lanes(range(WIDTH)), _repeated(builder, count))
    suffix = f"v{WIDTH}{kind.element.intrinsic_name}.p0"
    if value is None:
        return _call(
            builder, f"llvm.masked.load.{suffix}", kind, address, _INT(2), mask, kind(None)
        )
    _call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), value, address, _INT(2), mask)
    return None


def _rounded(builder: Any, strip: Any) -> Any:
    """The upper 16 bits of each lane are then the nearest bfloat16, with ties to even."""
    bits = builder.bitcast(strip, _INTS)
    is_odd = builder.and_(builder.lshr(bits, _each(16)), _each(1))
    return builder.add(bits, builder.add(is_odd, _each(0x7FFF)))


def _upper_halves(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.and_(bits, _each(-0x10000)), _FLOATS)


def _fma(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{WIDTH}f32", _FLOATS, first, second, addend)


splat = _instruction(STRIP, types.float32)(_repeated)
fma = _instruction(STRIP, STRIP, STRIP, STRIP)(_fma)


@_instruction(STRIP, None, types.intp, types.int32)
def load(builder: Any, place: Any, index: Any, count: Any) -> Any:
    if not _is_half(place):
        return _masked(builder, place, index, count, _FLOATS)
    bits = builder.zext(_masked(builder, place, index, count, _HALVES), _INTS)
    return builder.bitcast(builder.shl(bits, _each(16)), _FLOATS)


@_instruction(types.void, None, types.intp, types.int32, STRIP)
def store(builder: Any, place: Any, index: Any, count: Any, strip: Any) -> Any:
    if _is_half(place):
        strip = builder.trunc(builder.lshr(_rounded(builder, strip), _each(16)), _HALVES)
    return _masked(builder, place, index, count, strip.type, strip)


@_instruction(types.intp, None)
def per_word(builder: Any, place: Any) -> Any:
    return _INDEX(2 if _is_half(place) else 1)


@_instruction(STRIP, None, STRIP, STRIP)
def as_words(builder: Any, like: Any, first: Any, second: Any) -> Any:
    """For bfloat16, each lane's word holds both values, cut to 16 bits. For float32, the first."""
    if not _is_half(like):
        return first
    low, high = (builder.bitcast(each, _INTS) for each in (first, second))
    pairs = builder.or_(builder.lshr(low, _each(16)), builder.and_(high, _each(-0x10000)))
    return builder.bitcast(pairs, _FLOATS)


@_instruction(STRIP, STRIP)
def rounded(builder: Any, strip: Any) -> Any:
    """To the nearest bfloat16, with ties away from zero."""
    return _upper_halves(builder, builder.add(builder.bitcast(strip, _INTS), _each(0x8000)))


@_instruction(STRIP, STRIP, None, types.intp, STRIP)
def dot(builder: Any, total: Any, place: Any, index: Any, right: Any) -> Any:
    """Adds the product of the word numbered `index` and each lane's word."""
    word = builder.load(builder.gep(builder.bitcast(place, _FLOAT.as_pointer()), [index]), align=2)
    left = _repeated(builder, word)
    if not _is_half(place):
        return _fma(builder, left, right, total)
    if "+avx512bf16" not in _FEATURES:
        for shift in (_each(16), _each(0)):
            moved = (builder.shl(builder.bitcast(each, _INTS), shift) for each in (left, right))
            one, other = (_upper_halves(builder, each) for each in moved)
            total = _fma(builder, one, other, total)
        return total
    register, pairs = ir.VectorType(_FLOAT, 16), ir.VectorType(_INT, 16)
    results = []
    for part in (range(16), range(16, 32)):
        sums, *factors = (builder.shuffle_vector(x, x, _lanes(part)) for x in (total, right, left))
        factors = [builder.bitcast(each, pairs) for each in factors]
        results.append(_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", register, sums, *factors))
    return builder.shuffle_vector(*results, _lanes(range(WIDTH)))


@_instruction(STRIP, STRIP, STRIP, STRIP, STRIP)
def if_less(builder: Any, first: Any, second: Any, then: Any, otherwise: Any) -> Any:
    """NaN is less than nothing, and nothing is less than it."""
    return builder.select(builder.fcmp_ordered("<", first, second), then, otherwise)


@_instruction(STRIP, STRIP, types.int32)
def shifted_left(builder: Any, strip: Any, count: Any) -> Any:
    bits = builder.shl(builder.bitcast(strip, _INTS), _repeated(builder, count))
    return builder.bitcast(bits, _FLOATS)


@_instruction(types.float32, STRIP)
def lane_sum(builder: Any, strip: Any) -> Any:
    for step in (WIDTH >> level for level in range(1, WIDTH.bit_length())):
        across = _lanes([lane ^ step for lane in range(WIDTH)])
        strip = builder.fadd(strip, builder.shuffle_vector(strip, strip, across))
    return builder.extract_element(strip, _INT(0))


def _prefetch(builder: Any, place: Any, byte: Any, *, locality: int) -> None:
    """The address need not be valid."""
    address = builder.gep(builder.bitcast(place, cgutils.voidptr_t), [byte])
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(locality), _INT(1))


_hint = _instruction(types.void, None, types.intp)
prefetch = _hint(partial(_prefetch, locality=2))
"""Into the second-level cache."""
prefetch_once = _hint(partial(_prefetch, locality=0 if "+sse4a" in _FEATURES else 2))
"""For one read, so that it displaces little. Only on AMD's processors, where that was timed."""


@intrinsic
def at(context: Any, memory: Any, index: Any) -> Any:
    """A pointer to an element of a contiguous array, or past another pointer."""

    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = values[0]
        if isinstance(memory, types.Array):
            start = context.make_array(memory)(context, builder, start).data
        return builder.gep(start, [values[1]])

    is_valid = isinstance(memory, types.CPointer) or memory.layout == "C"
    return (types.CPointer(memory.dtype)(memory, types.intp), write) if is_valid else None


@intrinsic
def viewed(context: Any, place: Any, like: Any) -> Any:
    """The same address, with another pointer's type."""
    return like(place, like), lambda _, builder, __, both: builder.bitcast(both[0], both[1].type)


@intrinsic(prefer_literal=True)
def scratch(context: Any, kind: Any, count: Any) -> Any:
    """That many elements on the stack, aligned to a cache line. The count is a constant."""

    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element = context.get_value_type(kind.dtype)
        with builder.goto_entry_block():
            place = builder.alloca(element, count.literal_value)
        place.align = 64
        return place

    return types.CPointer(kind.dtype)(kind, count), write


_OPERATORS = {
    operator.add: "fadd",
    operator.sub: "fsub",
    operator.mul: "fmul",
    operator.truediv: "fdiv",
}
for _operator, _name in _OPERATORS.items():
    type_callable(_operator)(lambda _: lambda a, b: STRIP if a == b == STRIP else None)
    lower_builtin(_operator, _Strip, _Strip)(
        lambda _, builder, __, values, name=_name: getattr(builder, name)(*values)
    )
