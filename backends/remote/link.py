"""HTTP to one upstream server. Every failure leaves as one of our errors, without the key."""

import asyncio
import time
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from pydantic_core import from_json, to_json

from schemas.errors import (
    InvalidRequestError,
    LogitgateError,
    OverloadedError,
    ReplicaLostError,
    UpstreamError,
)

CONNECT_SECONDS = 3
# llama.cpp and uvicorn close an idle connection after 5 s, perhaps just as we would reuse it.
KEEP_ALIVE_SECONDS = 3
_LONGEST_MESSAGE = 400


class MissingRouteError(UpstreamError):
    """The server has no such route, or no longer has the model."""


class KeyRefusedError(UpstreamError):
    """The server wants another key than ours."""


class Link:
    def __init__(self, url: str, key: str | None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.headers = {"Content-Type": "application/json"}
        if key:
            self.headers["Authorization"] = f"Bearer {key}"
        self.proxy = _proxy(url)
        self.heard_at = time.monotonic()
        self.clients: dict[type, Any] = {}
        self.closers = AsyncExitStack()
        self._key = key
        self._waits: set[asyncio.Timeout] = set()

    async def json(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        async with self._response(path, body) as response:
            data = await self.wait(response.read())
        return from_json(data) if data else None

    async def events(self, path: str, body: Mapping[str, Any]) -> AsyncGenerator[list[Any], None]:
        """The JSON of server-sent events. Those that arrive together come as one list."""
        async with self._response(path, body) as response:
            rest = b""
            while data := await self.wait(response.content.readany()):
                *lines, rest = (rest + data).split(b"\n")
                payloads = (line[5:].strip() for line in lines if line.startswith(b"data:"))
                events = [from_json(each) for each in payloads if each != b"[DONE]"]
                for event in events:
                    if error := event.get("error"):
                        status = error.get("code") if isinstance(error, dict) else None
                        raise self.failure(status if isinstance(status, int) else 500, event)
                if events:
                    yield events

    async def wait[T](self, arrival: Awaitable[T]) -> T:
        """There is no time limit, since a queue or a prefill may be long, but `abort` ends it."""
        try:
            async with asyncio.timeout(None) as scope:
                self._waits.add(scope)
                try:
                    result = await arrival
                finally:
                    self._waits.discard(scope)
        except TimeoutError:
            raise ReplicaLostError("The upstream doesn't answer.") from None
        except (aiohttp.ClientError, OSError) as error:
            raise connection_failure(error) from None
        self.heard_at = time.monotonic()
        return result

    def abort(self) -> None:
        while self._waits:
            self._waits.pop().reschedule(0)

    async def disconnect(self) -> None:
        """Clients belong to an event loop. The next request makes new ones."""
        self.clients.clear()
        await self.closers.pop_all().aclose()

    def failure(self, status: int, body: Any, retry_after: str = "") -> LogitgateError:
        if status in (401, 403):  # Such a body may quote part of the key.
            return KeyRefusedError(f"The upstream refused the gateway's key, with {status}.")
        message = self.without_key(_message(body))[:_LONGEST_MESSAGE]
        if status in (400, 413, 422):
            return InvalidRequestError(f"The upstream refused the request: {message}")
        if status == 429:
            seconds = int(retry_after) if retry_after.isdecimal() else 1
            return OverloadedError(f"The upstream is overloaded: {message}", seconds)
        # Even a 503 may be for this request alone. If the replica is down, its next check tells.
        kind = MissingRouteError if status == 404 else UpstreamError
        return kind(f"The upstream answered {status}: {message}")

    def without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text

    @asynccontextmanager
    async def _response(
        self, path: str, body: Mapping[str, Any] | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        request = self._session().request(
            "GET" if body is None else "POST",
            self.url + path,
            data=None if body is None else to_json(body),
            allow_redirects=False,
        )
        # Leaving before the end closes the connection, which is how an engine learns to stop.
        async with await self.wait(request) as response:
            if response.status != 200:
                text = (await self.wait(response.read())).decode(errors="replace")
                raise self.failure(response.status, text, response.headers.get("Retry-After", ""))
            yield response

    def _session(self) -> aiohttp.ClientSession:
        if (session := self.clients.get(aiohttp.ClientSession)) is None:
            session = self.clients[aiohttp.ClientSession] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
                timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),
                headers=self.headers,
                proxy=self.proxy,
                cookie_jar=aiohttp.DummyCookieJar(),
            )
            self.closers.push_async_callback(session.close)
        known: aiohttp.ClientSession = session
        return known


def connection_failure(error: BaseException) -> ReplicaLostError:
    """Only the error's class is told: its text would give clients the upstream's address."""
    return ReplicaLostError(f"The connection to the upstream failed ({type(error).__name__}).")


def _message(body: Any) -> str:
    """Engines nest it under `error`, or don't, or send a plain string."""
    if isinstance(body, str):
        with suppress(ValueError):
            body = from_json(body)
    for field in ("error", "message", "detail"):
        body = body.get(field, body) if isinstance(body, dict) else body
    return " ".join(str(body).split())


def _proxy(url: str) -> str | None:
    """Plain HTTP means a nearby server, which a proxy for the internet could not reach."""
    parts = urlsplit(url)
    if parts.scheme != "https" or urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get("https")
