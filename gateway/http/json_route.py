"""What every POST route needs: a bounded JSON body, and no more work once the client has left."""

import asyncio
import codecs
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from schemas.errors import BodyTooLargeError, InvalidRequestError

MAX_BODY_BYTES = 16 * 2**20
_CLIENT_CLOSED_REQUEST = 499

Handler = Callable[[Request], Coroutine[Any, Any, Response]]


class _ParsedRequest(Request):
    """Claims to be JSON whatever the client said: `curl -d` labels its body as a form."""

    def __init__(self, request: Request, body: bytes) -> None:
        headers = [header for header in request.scope["headers"] if header[0] != b"content-type"]
        request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
        super().__init__(request.scope, request.receive)
        self._raw = body
        # Unlike the standard parser, this one bounds nesting and refuses lone surrogates.
        try:
            self._parsed = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise InvalidRequestError(f"The body is not valid JSON in UTF-8: {error}") from error

    async def body(self) -> bytes:
        return self._raw

    async def json(self) -> Any:
        return self._parsed


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()

        async def handle_while_connected(request: Request) -> Response:
            try:
                parsed = _ParsedRequest(request, await _read_body(request))
            except ClientDisconnect:
                return Response(status_code=_CLIENT_CLOSED_REQUEST)
            work = asyncio.create_task(handle(parsed))
            # After the body, the only message left to receive is the disconnect.
            leaving = asyncio.ensure_future(request.receive())
            try:
                await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
                return work.result() if work.done() else Response(None, _CLIENT_CLOSED_REQUEST)
            finally:
                leaving.cancel()
                work.cancel()

        return handle_while_connected


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise BodyTooLargeError(f"The body is larger than {MAX_BODY_BYTES} bytes.")
    return bytes(body)
