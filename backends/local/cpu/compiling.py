"""How Python functions become kernels, and how a kernel runs on torch's threads."""

import ctypes
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

# Found through torch, so that it is torch's own OpenMP and the two share one team of threads.
_FORK = ctypes.CDLL(torch._C.__file__).GOMP_parallel
binding.add_symbol("logitgate_fork", ctypes.cast(_FORK, ctypes.c_void_p).value)

_FILES = sorted(Path(__file__).parent.glob("*.py"))
_SOURCES = f"{zlib.crc32(b''.join(map(Path.read_bytes, _FILES))):x}"
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
# Only Python's caller owns an array, so nothing below it needs to count references.
_INNER = {**_OPTIONS, "no_cpython_wrapper": True, "_nrt": False}


def part(function: Function) -> Function:
    """Compiled into the kernels that call it."""
    return cast(Function, numba.njit(function, forceinline=True, **_INNER))


def body(function: Function) -> Function:
    """The same, but left a function of its own, so that its loops get all the registers."""
    return cast(Function, numba.njit(function, **_INNER))


def kernel(function: Function) -> Function:
    """Called from Python, and kept on disk."""
    function.__qualname__ += f"_{_SOURCES}"  # numba would notice a change in its own file only.
    compiled = numba.njit(function, nogil=True, **_OPTIONS)
    with suppress(RuntimeError):  # There may be no folder to write to.
        compiled.enable_caching()
    return cast(Function, compiled)


@intrinsic
def on_threads(typing: Any, work: Any, threads: Any, arguments: Any) -> Any:
    """Each thread calls `work`. numba's `prange` would take twice as long to compile."""
    call = work.get_call_type(typing, tuple(arguments), {})

    def write(context: Any, builder: Any, signature: Any, values: Any) -> None:
        compiled, module = work.dispatcher.overloads[call.args], builder.module
        context.add_linking_libs([compiled.library])
        shared = cgutils.alloca_once_value(builder, values[2])
        kind = ir.FunctionType(ir.VoidType(), [shared.type])
        entry = ir.Function(module, kind, module.get_unique_name("entry"))
        entry.linkage = "internal"
        inner = ir.IRBuilder(entry.append_basic_block())
        own = cgutils.unpack_tuple(inner, inner.load(entry.args[0]))
        context.call_internal_no_propagate(inner, compiled.fndesc, compiled.signature, own)
        inner.ret_void()
        given = entry, shared, values[1], values[1].type(0)
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in given])
        builder.call(cgutils.get_or_insert_function(module, kind, "logitgate_fork"), given)

    return types.void(work, types.int32, arguments), write
