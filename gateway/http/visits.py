"""One admitted request, as a route sees it."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Request

from gateway.chat.reply import Reply
from gateway.chat.turn import Delta
from gateway.http.admission import Admission
from gateway.http.metrics import Metrics
from gateway.http.records import record_of
from gateway.registry import Registry
from schemas.decisions import DecisionOptions
from schemas.errors import DeadlineError
from schemas.generation import GenerationRequest, Usage
from schemas.rerank import RerankRequest


class Visit:
    def __init__(self, request: Request, model: str) -> None:
        """Takes a place in the model's queue, which it keeps until the reply has been sent."""
        state = request.app.state
        registry: Registry = state.registry
        admission: Admission = state.admission
        self.metrics: Metrics = state.metrics
        self.record = record_of(request.scope)
        self.timeout = admission.options.request_timeout
        admission.enter(self.record, registry.first_name(model))

    def private[BodyT: GenerationRequest | DecisionOptions | RerankRequest](
        self, body: BodyT
    ) -> BodyT:
        """The request, under a cache salt that no other key can name."""
        if not (tenant := self.record.ticket.tenant):
            return body
        return body.model_copy(update={"cache_salt": tenant + body.cache_salt})  # type: ignore[return-value]


class WatchedReply(Reply):
    """Times a reply's pieces, ends it at the deadline, and counts its tokens however it ends."""

    def __init__(self, reply: Reply, visit: Visit) -> None:
        self.count = reply.count
        self._reply = reply
        self._visit = visit

    def usage(self) -> Usage:
        return self._reply.usage()

    async def stream(self) -> AsyncGenerator[Delta]:
        record, timeout = self._visit.record, self._visit.timeout
        gaps = self._visit.metrics.token_gaps.labels(record.model)
        latest: dict[int, float] = {}
        try:
            async with aclosing(self._reply.stream()) as deltas:
                while True:
                    if (left := record.arrived_at + timeout - time.monotonic()) <= 0:
                        raise TimeoutError
                    async with asyncio.timeout(left):
                        delta = await anext(deltas, None)
                    if delta is None:
                        return
                    now = time.monotonic()
                    record.first_token_at = record.first_token_at or now
                    if delta.index in latest and not delta.finish_reason:
                        gaps.observe(now - latest[delta.index])
                    latest[delta.index] = now
                    yield delta
        except TimeoutError:
            raise DeadlineError(timeout) from None
        finally:
            if (ticket := record.ticket).started_at or latest:
                usage = self.usage()
                ticket.prompt_tokens = usage["prompt_tokens"]
                ticket.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
                ticket.completion_tokens = usage["completion_tokens"]
