"""A reply as server-sent events."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Mapping
from contextlib import AsyncExitStack, aclosing
from typing import Any

from pydantic_core import to_json
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.types import Receive, Scope, Send

from gateway.chat.formats import ReplyFormat
from gateway.chat.reply import Reply
from gateway.chat.turn import Delta
from gateway.http.errors import reported
from gateway.http.records import Record
from gateway.tasks import cancel
from schemas.generation import ReplyChoice, StreamOptions

HEARTBEAT_SECONDS = 15
HEADER_WAIT_SECONDS = 1.0


class _Response(EventSourceResponse):
    """It ends the work, which has begun, even if its events are never read."""

    def __init__(self, work: AsyncExitStack, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._work:
            await super().__call__(scope, receive, send)


class EventStream:
    def __init__(
        self, reply: Reply, shape: ReplyFormat, options: StreamOptions, record: Record
    ) -> None:
        self._record = record
        self._reply = reply
        self._shape = shape
        self._options = options
        self._unfinished = set(range(reply.count))

    async def response(self) -> EventSourceResponse:
        """Waits a moment for the first delta, so that an early failure gets a real status."""
        async with AsyncExitStack() as work:
            deltas = await work.enter_async_context(aclosing(self._reply.stream()))
            first = asyncio.ensure_future(anext(deltas))
            work.push_async_callback(cancel, first)
            await asyncio.wait([first], timeout=HEADER_WAIT_SECONDS)
            if first.done():
                first.result()
            return _Response(
                work.pop_all(),
                self._events(first, deltas),
                sep="\n",
                ping=HEARTBEAT_SECONDS,
                ping_message_factory=self._heartbeat,
                # The default ends streams cleanly at shutdown, so a cut reply would look whole.
                shutdown_grace_period=math.inf,
            )

    async def _events(
        self, first: Awaitable[Delta], rest: AsyncIterator[Delta]
    ) -> AsyncGenerator[bytes]:
        try:
            for opener in self._shape.openers(self._reply.count):
                yield self._choice_event(opener)
            delta: Delta | None = await first
            while delta is not None:
                if delta.finish_reason:
                    self._unfinished.remove(delta.index)
                yield self._choice_event(self._shape.piece(delta))
                delta = await anext(rest, None)
            if self._options.include_usage:
                yield _event(self._shape.chunk(None, self._reply.usage()))
        except Exception as error:
            yield _event(reported(error, self._record).body())
        yield b"data: [DONE]\n\n"

    def _choice_event(self, choice: ReplyChoice) -> bytes:
        usage = self._reply.usage() if self._options.continuous_usage_stats else None
        return _event(self._shape.chunk(choice, usage))

    def _heartbeat(self) -> ServerSentEvent:
        """An empty delta: LangChain gives up on a stream that sends only comments."""
        if not self._unfinished:
            return ServerSentEvent(comment="ping", sep="\n")
        empty = self._shape.piece(Delta(min(self._unfinished)))
        return ServerSentEvent(to_json(self._shape.chunk(empty)).decode(), sep="\n")


def _event(body: Mapping[str, Any]) -> bytes:
    # ASCII only: some clients split lines at U+2028 and U+0085 too.
    return b"data: " + to_json(body, ensure_ascii=True) + b"\n\n"
