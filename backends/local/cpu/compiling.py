"""How Python functions become kernels."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba

_FILES = sorted(Path(__file__).parent.glob("*.py"))
_SOURCES = f"{zlib.crc32(b''.join(map(Path.read_bytes, _FILES))):x}"
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
# Only Python's caller owns an array, so nothing below it needs to count references.
_INNER = {**_OPTIONS, "no_cpython_wrapper": True, "_nrt": False}


def part[Function: Callable[..., Any]](function: Function) -> Function:
    """Compiled into the kernels that call it."""
    return cast(Function, numba.njit(function, forceinline=True, **_INNER))


def body[Function: Callable[..., Any]](function: Function) -> Function:
    """The same, but left a function of its own, so that its loops get all the registers."""
    return cast(Function, numba.njit(function, **_INNER))


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Called from Python, and kept on disk."""
    function.__qualname__ += f"_{_SOURCES}"  # numba would notice a change in its own file only.
    compiled = numba.njit(function, nogil=True, **_OPTIONS)
    with suppress(RuntimeError):  # There may be no folder to write to.
        compiled.enable_caching()
    return cast(Function, compiled)
