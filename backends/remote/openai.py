"""Any other OpenAI-compatible server, through the openai SDK. It takes text, and no tokens."""

from collections.abc import AsyncGenerator, Awaitable, Mapping
from typing import Any

import httpx2
import openai

from backends.remote.discovery import Card
from backends.remote.link import CONNECT_SECONDS, KEEP_ALIVE_SECONDS, Link, connection_failure

_HEADERS = ("host", "accept", "accept-encoding", "content-length", "user-agent")


async def post(link: Link, card: Card, path: str, body: Mapping[str, Any]) -> Any:
    """The SDK's typed methods would copy each request and reply field by field, for nothing."""
    sent = {**body, "model": card.model}
    return await _wait(link, _client(link, card).post(path, body=sent, cast_to=object))


async def events(
    link: Link, card: Card, path: str, body: Mapping[str, Any]
) -> AsyncGenerator[Any, None]:
    opening = _client(link, card).post(
        path,
        body={**body, "model": card.model, "stream": True},
        cast_to=object,
        stream=True,
        stream_cls=openai.AsyncStream[object],
    )
    async with await _wait(link, opening) as stream:
        while (event := await _wait(link, anext(stream, None))) is not None:
            yield event


async def _wait[T](link: Link, arrival: Awaitable[T]) -> T:
    try:
        return await link.wait(arrival)
    except openai.APIStatusError as error:
        retry_after = error.response.headers.get("retry-after", "")
        raise link.failure(error.status_code, error.body, retry_after) from None
    except (openai.APIConnectionError, httpx2.HTTPError) as error:
        raise connection_failure(error) from None
    except openai.APIError as error:  # An error event.
        raise link.failure(500, error.body or error.message) from None


def _client(link: Link, card: Card) -> openai.AsyncOpenAI:
    client: openai.AsyncOpenAI | None = link.clients.get(openai.AsyncOpenAI)
    if client is not None:
        return client

    async def set_headers(request: httpx2.Request) -> None:
        """The SDK adds secrets from `OPENAI_*` variables, which are not for this upstream."""
        kept = {name: request.headers[name] for name in _HEADERS if name in request.headers}
        request.headers = httpx2.Headers(kept | link.headers)

    client = link.clients[openai.AsyncOpenAI] = openai.AsyncOpenAI(
        base_url=link.url + card.api_path,
        api_key="unused",
        max_retries=0,
        timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
        http_client=openai.DefaultAioHttpClient(
            limits=httpx2.Limits(max_connections=0, keepalive_expiry=KEEP_ALIVE_SECONDS),
            event_hooks={"request": [set_headers]},
            follow_redirects=False,
            proxy=link.proxy,
            trust_env=link.url.startswith("https:"),
        ),
    )
    link.closers.push_async_callback(client.close)
    return client
