"""The local engine behind the cross-encoder seam: pairs from all requests share each pass."""

import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence

from backends.base import Pair
from backends.local.worker import Letter, Mailbox, StepLoop, Worker
from schemas.errors import BackendError

logger = logging.getLogger(__name__)

Classifier = Callable[[Sequence[Pair]], list[float]]


class _Request:
    def __init__(self, pairs: Sequence[Pair]) -> None:
        self.pairs = pairs
        self.taken = 0
        self.margins: list[float] = []
        self.mailbox: Mailbox[list[float]] = Mailbox()


class EncoderEngine:
    def __init__(self, classify: Classifier, step_tokens: int) -> None:
        self._classify = classify
        self._step_tokens = step_tokens
        self._queue: OrderedDict[_Request, None] = OrderedDict()

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def add(self, job: _Request) -> None:
        self._queue[job] = None

    def remove(self, job: _Request) -> None:
        self._queue.pop(job, None)

    def step(self) -> list[Letter]:
        batch = self._take()
        members = dict.fromkeys(request for request, _ in batch)
        try:
            margins = self._classify([pair for _, pair in batch])
            if not all(map(math.isfinite, margins)):
                raise FloatingPointError("the margins are not finite")
        except Exception:
            logger.exception("A forward pass failed")
            for request in members:
                self.remove(request)
            return [(request.mailbox, BackendError.failed_pass()) for request in members]
        for (request, _), margin in zip(batch, margins, strict=True):
            request.margins.append(margin)
        return [(each.mailbox, each.margins) for each in members if each not in self._queue]

    def _take(self) -> list[tuple[_Request, Pair]]:
        """One pair from each request in turn, so that a large request delays a small one little."""
        batch: list[tuple[_Request, Pair]] = []
        tokens = 0
        while self._queue:
            request = next(iter(self._queue))
            pair = request.pairs[request.taken]
            tokens += len(pair.ids)
            if batch and tokens > self._step_tokens:
                break
            batch.append((request, pair))
            request.taken += 1
            self._queue.move_to_end(request)
            if request.taken == len(request.pairs):
                self.remove(request)
        return batch


class LocalCrossEncoder:
    def __init__(self, engine: EncoderEngine, worker: Worker, context_length: int) -> None:
        self.context_length = context_length
        self._loop: StepLoop[_Request] = StepLoop(engine, worker)

    async def margins(self, pairs: Sequence[Pair]) -> list[float]:
        if not pairs:
            return []
        request = _Request(pairs)
        with self._loop.running([request], request.mailbox):
            return await request.mailbox.receive()

    async def is_healthy(self) -> bool:
        return not self._loop.stopped

    def close(self) -> None:
        self._loop.close()
