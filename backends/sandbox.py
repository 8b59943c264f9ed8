"""Runs work whose cost a request controls, in processes that die when it takes too much.

Compiling a grammar can't be interrupted, and can exhaust memory or the stack. Here that ends one
process and fails one request.
"""

import asyncio
import multiprocessing
import os
import resource
import signal
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from schemas.errors import InvalidRequestError

MAX_SECONDS = 5.0
MAX_BYTES = 2 * 2**30
# They take cores from the engine. With two, one slow grammar holds up no other.
_PROCESSES = max(2, (os.cpu_count() or 1) // 4)
# Callers wait on threads of their own, so that they never fill the event loop's default pool.
_THREADS = 64
_ABANDONED: ContextVar[threading.Event] = ContextVar("abandoned")


class Sandbox:
    def __init__(self, seconds: float = MAX_SECONDS) -> None:
        self._seconds = seconds
        self._context = multiprocessing.get_context("forkserver")
        # Importing it takes seconds. Forked from a process that has, a replacement takes none.
        self._context.set_forkserver_preload(["xgrammar"])
        self._threads = ThreadPoolExecutor(_THREADS, "logitgate-sandbox", _hide_ctrl_c)
        self._permits = threading.Semaphore(_PROCESSES)
        self._idle: list[tuple[BaseProcess, Connection]] = []

    def warm_up(self) -> None:
        """Starts the first process in the background."""
        self._threads.submit(self.call, int)

    async def offload[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs, on a thread, a function that uses `call`."""
        context, abandoned = copy_context(), threading.Event()
        context.run(_ABANDONED.set, abandoned)
        try:
            return await asyncio.wrap_future(
                self._threads.submit(context.run, function, *arguments)
            )
        finally:
            abandoned.set()

    def call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Blocks. The function, its arguments, its result and its errors must all pickle."""
        with self._permits:
            if (abandoned := _ABANDONED.get(None)) and abandoned.is_set():
                raise CancelledError  # Its request ended while it waited.
            process, connection = self._take()
            try:
                connection.send((function, arguments))
                result, error = connection.recv()
            except (EOFError, OSError):
                connection.close()
                process.join()
                raise self._too_costly(process.exitcode) from None
            self._idle.append((process, connection))
        if isinstance(error, MemoryError | RecursionError):
            raise self._too_costly(None)
        if error is not None:
            raise error
        returned: T = result
        return returned

    def _take(self) -> tuple[BaseProcess, Connection]:
        with suppress(IndexError):
            while True:
                process, connection = self._idle.pop()
                if process.is_alive():
                    return process, connection
                connection.close()
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(theirs, self._seconds), daemon=True)
        with theirs:
            process.start()
        return process, ours

    def _too_costly(self, exit_code: int | None) -> InvalidRequestError:
        timed_out = exit_code == -signal.SIGALRM
        cost = f"takes more than {self._seconds:g} s" if timed_out else "is too large or too deep"
        return InvalidRequestError(f"The constraint {cost} to compile.")


def _hide_ctrl_c() -> None:
    """The fork server inherits this thread's mask, and can't ignore the signal until it is up."""
    resource_tracker.ensure_running()  # Starting it would undo the mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


def _serve(connection: Connection, seconds: float) -> None:
    # Ctrl-C reaches the whole process group, and the server may still be finishing requests.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    limit = psutil.Process().memory_info().vms + MAX_BYTES
    with suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    with suppress(EOFError, OSError):
        while True:
            function, arguments = connection.recv()
            # With no handler, the alarm ends the process even in the middle of native code.
            signal.setitimer(signal.ITIMER_REAL, seconds)
            outcome: tuple[Any, Exception | None]
            try:
                outcome = function(*arguments), None
            except Exception as error:
                outcome = None, error
            signal.setitimer(signal.ITIMER_REAL, 0)
            connection.send(outcome)
