"""Work that takes one forward pass and keeps nothing: items from all requests share each pass."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch

from backends.local.devices import failed_pass
from backends.local.worker import Letter, Mailbox, StepLoop, Worker
from schemas.errors import InvalidRequestError, LogitgateError

logger = logging.getLogger(__name__)


class _Request[Item, Result]:
    def __init__(self, items: Sequence[Item]) -> None:
        self.items = items
        self.taken = 0
        self.results: list[Result] = []
        self.error: LogitgateError | None = None
        self.mailbox: Mailbox[list[Result]] = Mailbox()


class BatchEngine[Item, Result]:
    def __init__(
        self,
        run: Callable[[Sequence[Item]], list[Result]],
        size: Callable[[Item], int],
        step_size: int,
        cost: Callable[[Item], int] | None = None,
    ) -> None:
        """A step is filled by `cost`, if that isn't the size. Only the worker calls it."""
        self._run = run
        self.size = size
        self._cost = cost or size
        self._step_size = step_size
        self._queue: OrderedDict[_Request[Item, Result], None] = OrderedDict()

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def add(self, job: _Request[Item, Result]) -> None:
        self._queue[job] = None

    def remove(self, job: _Request[Item, Result]) -> None:
        self._queue.pop(job, None)

    def step(self) -> list[Letter]:
        batch = self._take()
        members = dict.fromkeys(request for request, _ in batch)
        for request in members:
            request.mailbox.ticket.start()
        self._attempt(batch)
        ended = (each for each in members if each not in self._queue)
        return [(each.mailbox, each.error or each.results) for each in ended]

    def _attempt(self, batch: list[tuple[_Request[Item, Result], Item]]) -> None:
        """A failed pass is run again in halves, so that only a request at fault fails."""
        if not (batch := [(request, item) for request, item in batch if not request.error]):
            return
        try:
            for (request, _), result in zip(batch, self._run([i for _, i in batch]), strict=True):
                request.results.append(result)
            return
        except torch.AcceleratorError:
            raise  # No later pass would work.
        except Exception as error:
            if len(batch) == 1:
                self._fail(batch[0][0], error)
                return
            logger.warning("Running a pass again in halves, after %s", type(error).__name__)
        # Outside the handler, whose traceback holds the failed pass's memory.
        self._attempt(batch[: len(batch) // 2])
        self._attempt(batch[len(batch) // 2 :])

    def _fail(self, request: _Request[Item, Result], error: Exception) -> None:
        self.remove(request)
        request.error = error if isinstance(error, InvalidRequestError) else failed_pass(error)

    def _take(self) -> list[tuple[_Request[Item, Result], Item]]:
        """One item from each request in turn, so that a large request delays a small one little."""
        batch: list[tuple[_Request[Item, Result], Item]] = []
        total = 0
        while self._queue:
            request = next(iter(self._queue))
            item = request.items[request.taken]
            total += self._cost(item)
            if batch and total > self._step_size:
                break
            batch.append((request, item))
            request.taken += 1
            self._queue.move_to_end(request)
            if request.taken == len(request.items):
                self.remove(request)
        return batch


class BatchBackend[Item, Result]:
    def __init__(
        self, engine: BatchEngine[Item, Result], worker: Worker, context_length: int
    ) -> None:
        self.context_length = context_length
        self._size = engine.size
        self._loop: StepLoop[_Request[Item, Result]] = StepLoop(engine, worker)

    async def run(self, items: Sequence[Item]) -> list[Result]:
        if not items:
            return []
        # Neighbours in size make batches that need little padding.
        order = sorted(range(len(items)), key=lambda at: self._size(items[at]))
        request: _Request[Item, Result] = _Request([items[at] for at in order])
        with self._loop.running([request], request.mailbox):
            results = dict(zip(order, await request.mailbox.receive(), strict=True))
        return [results[at] for at in range(len(items))]

    async def is_healthy(self) -> bool:
        return not self._loop.stopped

    def close(self) -> None:
        self._loop.close()
