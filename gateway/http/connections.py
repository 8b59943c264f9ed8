"""uvicorn's connection, with the bounds that it lacks: on headers, and on a client that stalls."""

import asyncio
import socket

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 * 2**10
STALL_SECONDS = 30.0
# Longer than clients keep idle connections, so that none is closed just as it is reused.
IDLE_SECONDS = 75
_LOOKS = 3
_KERNEL_BYTES = 64 * 2**10
# Portable builds of Python for Linux, such as uv's, use headers that are older than the option.
_NOTSENT_LOWAT: int = getattr(socket, "TCP_NOTSENT_LOWAT", 25)


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # With megabytes queued in the kernel, a slow reader would look like one that has stopped.
        own = transport.get_extra_info("socket")
        own.setsockopt(socket.IPPROTO_TCP, _NOTSENT_LOWAT, _KERNEL_BYTES)
        self._header_bytes = self._body_bytes = self._requests = 0
        self._seen: object = None
        self._looks = 0
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        self._header_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as stop:
            self._decline_upgrade(data[stop.args[0] :])
        except httptools.HttpParserError:
            self.send_400_response("This is not a valid HTTP request.")
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than {MAX_HEADER_BYTES} bytes.")

    def _decline_upgrade(self, rest: bytes | memoryview) -> None:
        """`curl --http2` and Java's client offer HTTP/2. The parser would drop their body."""
        kept = [b": ".join(header) for header in self.headers if header[0] != b"upgrade"]
        if len(kept) == len(self.headers):
            self.send_400_response("This server is no proxy.")
            return
        first = b" ".join([self.parser.get_method(), self.url, b"HTTP/1.1"])
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([first, *kept, b"", rest]))

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._requests += 1
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        self._body_bytes += len(body)
        super().on_body(body)

    def _watch(self) -> None:
        """Dropping the connection cancels its request, and frees what was waiting to be sent."""
        cycle, unsent = self.cycle, self.transport.get_write_buffer_size()
        is_idle = cycle is None or cycle.response_complete
        state = self._requests, is_idle, unsent, self._body_bytes
        self._looks = self._looks + 1 if state == self._seen else 0
        self._seen = state
        still = self._looks * STALL_SECONDS / _LOOKS
        is_clients_move = unsent or (not is_idle and cycle.more_body)
        if (is_clients_move and self._looks >= _LOOKS) or (is_idle and still > IDLE_SECONDS):
            self.transport.abort()
        self._timer = self.loop.call_later(STALL_SECONDS / _LOOKS, self._watch)
