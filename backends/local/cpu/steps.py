"""How kernels run on torch's threads.

A step is a row of memory that holds one kernel call. The threads share out its tasks, and go
through any number of steps without coming back to Python.
"""

import ctypes
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from backends.local.cpu.blocks import Pointer
from backends.local.cpu.compiling import body, kernel, part
from backends.local.cpu.memory import CACHE_LINE
from backends.local.cpu.simd import at

_LINE, _REGIONS = CACHE_LINE // 8, 4
# In words. Each counter has a cache line: the threads at work, and each region's claimed tasks.
_AT_WORK, _CLAIMED = 0, _LINE
_ENTRY = _CLAIMED + _REGIONS * _LINE
_ARGUMENTS, STEP_WORDS = _ENTRY + 1, _ENTRY + 9 * _LINE
_WORD, _INT = ir.IntType(64), ir.IntType(32)
_ENTRY_TYPE = ir.FunctionType(ir.VoidType(), [_WORD.as_pointer()])

# Found through torch, so that it is torch's own OpenMP and the two share one team of threads.
_OPENMP = ctypes.CDLL(torch._C.__file__)
for _name in ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"):
    binding.add_symbol(f"torch_{_name}", ctypes.cast(_OPENMP[_name], ctypes.c_void_p).value)
_own_number = types.ExternalFunction("torch_omp_get_thread_num", types.int32())
_team_size = types.ExternalFunction("torch_omp_get_num_threads", types.int32())
_yield_core = types.ExternalFunction("sched_yield", types.int32())


@intrinsic
def write_step(typing: Any, step: Any, work: Any, arguments: Any) -> Any:
    """Each thread will call `work(step, *arguments)`. The step keeps no array alive."""
    call = work.get_call_type(typing, (step, *arguments), {})

    def write(context: Any, builder: Any, signature: Any, values: Any) -> None:
        compiled, module = work.dispatcher.overloads[call.args], builder.module
        context.add_linking_libs([compiled.library])
        if context.get_abi_sizeof(values[2].type) > 8 * (STEP_WORDS - _ARGUMENTS):
            raise TypeError("a step has no room for these arguments")

        def field(builder: Any, step: Any, word: int, kind: Any) -> Any:
            return builder.bitcast(builder.gep(step, [_WORD(word)]), kind.as_pointer())

        entry = ir.Function(module, _ENTRY_TYPE, module.get_unique_name("entry"))
        entry.linkage = "internal"
        inner, (own,) = ir.IRBuilder(entry.append_basic_block()), entry.args
        given = cgutils.unpack_tuple(
            inner, inner.load(field(inner, own, _ARGUMENTS, values[2].type))
        )
        context.call_internal_no_propagate(
            inner, compiled.fndesc, compiled.signature, [own, *given]
        )
        inner.ret_void()
        for word, value in ((_ENTRY, entry), (_ARGUMENTS, values[2])):
            builder.store(value, field(builder, values[0], word, value.type))

    return types.void(step, work, arguments), write


def _entry(builder: Any, step: Any) -> Any:
    address = builder.load(builder.gep(step, [_WORD(_ENTRY)]))
    return builder.inttoptr(address, _ENTRY_TYPE.as_pointer())


@intrinsic
def _call(typing: Any, step: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.call(_entry(builder, values[0]), values)

    return types.void(step), write


@intrinsic
def _call_on_threads(typing: Any, step: Any, threads: Any) -> Any:
    """numba's `prange` would take twice as long to compile."""

    def write(context: Any, builder: Any, signature: Any, values: Any) -> None:
        given = _entry(builder, values[0]), *values, _INT(0)
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in given])
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "torch_GOMP_parallel"), given
        )

    return types.void(step, types.int32), write


@intrinsic
def _add(typing: Any, place: Any, amount: Any) -> Any:
    """Atomically. It returns the old value."""
    signature = types.intp(place, types.intp)
    return signature, lambda _, builder, __, both: builder.atomic_rmw("add", *both, "seq_cst")


@part
def claim(step: Pointer, tasks: int) -> int:
    """A task that no thread has had, or `tasks` if there is none. Only then may `work` return.

    A thread starts in a region of its own, so it mostly reads rows that it wrote a step earlier.
    """
    threads = _team_size()
    regions = min(threads, _REGIONS)
    home = _own_number() * regions // threads
    for turn in range(home, home + regions):
        region = turn % regions
        task: int = tasks * region // regions + _add(at(step, _CLAIMED + region * _LINE), 1)
        if task < tasks * (region + 1) // regions:
            return task
    return tasks


@kernel
def play(threads: int, steps: np.ndarray) -> None:
    """The first row is for its own use."""
    for row in range(len(steps)):
        for counter in range(_AT_WORK, _CLAIMED + min(threads, _REGIONS) * _LINE, _LINE):
            steps[row, counter] = 0
    write_step(at(steps, 0), _play_in_order, (steps,))
    _call_on_threads(at(steps, 0), threads)


@body
def _play_in_order(_: Pointer, steps: np.ndarray) -> None:
    """A thread waits only for those that hold a task, so one that has lost its core delays none."""
    for row in range(1, len(steps)):
        step = at(steps, row * STEP_WORDS)
        _add(at(step, _AT_WORK), 1)
        _call(step)
        _add(at(step, _AT_WORK), -1)
        while _add(at(step, _AT_WORK), 0):
            _yield_core()
