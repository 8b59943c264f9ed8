"""The thread that owns a device's models, and the hand-off between it and the event loop."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch

from backends.local.devices import prepare_thread
from backends.tickets import current_ticket
from schemas.errors import LogitgateError, UnavailableError, without_message

logger = logging.getLogger(__name__)


class Worker:
    """Runs calls in order on one thread, so the state they touch needs no locks.

    Models on one device share a worker, and are loaded on it. Each further thread that runs torch
    gets an OpenMP team of its own; with more team threads than cores, OpenMP sleeps between
    operations instead of spinning, and a decode step takes about twice as long.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.has_failed = False
        """Whether one of its engines has stopped with an error."""
        self._executor = ThreadPoolExecutor(1, f"logitgate-{device}", prepare_thread, (device,))

    def call[T](self, function: Callable[[], T]) -> T:
        return self._executor.submit(function).result()

    def post(self, function: Callable[[], None]) -> None:
        self._executor.submit(function)


class Mailbox[T]:
    """Where a coroutine waits for the results of its jobs."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.ticket = current_ticket()
        self.queue: asyncio.Queue[T | LogitgateError] = asyncio.Queue()

    async def receive(self) -> T:
        item = await self.queue.get()
        if isinstance(item, LogitgateError):
            raise item
        return item


Letter = tuple[Mailbox[Any], object]


class Engine[JobT](Protocol):
    """Synchronous, and only ever touched by its worker."""

    @property
    def busy(self) -> bool: ...

    def add(self, job: JobT) -> None: ...

    def remove(self, job: JobT) -> None: ...

    def step(self) -> list[Letter]: ...


class StepLoop[T]:
    """Steps an engine for as long as it has work.

    Each step queues the next behind whatever came meanwhile: new jobs, cancellations and the
    steps of the device's other models.
    """

    def __init__(self, engine: Engine[T], worker: Worker) -> None:
        self._engine = engine
        self._worker = worker
        self._waiting: set[Mailbox[Any]] = set()
        self._step_is_queued = False
        self.stopped = False

    @contextmanager
    def running(self, jobs: Sequence[T], mailbox: Mailbox[Any]) -> Iterator[None]:
        """The jobs arrive in one step. Leaving the block cancels what is left of them."""
        mailbox.ticket.queue()
        self._post(partial(self._add, jobs, mailbox))
        try:
            yield
        finally:
            self._post(partial(self._remove, jobs, mailbox))

    def close(self) -> None:
        self._worker.call(self._stop)

    def _post(self, action: Callable[[], None]) -> None:
        self._worker.post(partial(self._perform, action))

    def _perform(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            # An engine handles the failure of a forward pass, so its state is now unknown.
            logger.error("The engine stopped with %s", without_message(error))
            self.stopped = self._worker.has_failed = True
        if self.stopped:
            self._stop()
        elif self._engine.busy and not self._step_is_queued:
            self._step_is_queued = True
            self._post(self._step)

    def _add(self, jobs: Sequence[T], mailbox: Mailbox[Any]) -> None:
        self._waiting.add(mailbox)
        for job in jobs:
            self._engine.add(job)

    def _remove(self, jobs: Sequence[T], mailbox: Mailbox[Any]) -> None:
        self._waiting.discard(mailbox)
        for job in jobs:
            self._engine.remove(job)

    def _step(self) -> None:
        self._step_is_queued = False
        if self._engine.busy and not self.stopped:
            with torch.inference_mode():
                _send(self._engine.step())

    def _stop(self) -> None:
        self.stopped = True
        _send([(box, UnavailableError("The model's engine has stopped.")) for box in self._waiting])
        self._waiting.clear()


def _send(letters: list[Letter]) -> None:
    """Wakes each event loop once, however many requests the step served."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[Letter]] = defaultdict(list)
    for letter in letters:
        by_loop[letter[0].loop].append(letter)
    for loop, its_letters in by_loop.items():
        if not loop.is_closed():
            loop.call_soon_threadsafe(_deliver, its_letters)


def _deliver(letters: list[Letter]) -> None:
    for mailbox, item in letters:
        mailbox.queue.put_nowait(item)
