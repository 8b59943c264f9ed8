"""What every POST route needs: a bounded JSON body, and no more work once the client has left."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from gateway.http.bodies import read_json
from schemas.errors import BrokenOffError

_CLIENT_CLOSED_REQUEST = 499
_RESTARTS = 2

Handler = Callable[[Request], Coroutine[Any, Any, Response]]


class _ParsedRequest(Request):
    """Claims to be JSON whatever the client said: `curl -d` labels its body as a form."""

    def __init__(self, request: Request, body: Any) -> None:
        headers = [header for header in request.scope["headers"] if header[0] != b"content-type"]
        request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
        super().__init__(request.scope, request.receive)
        self._parsed = body

    async def body(self) -> bytes:
        """FastAPI only looks at whether there is one."""
        return b"{}"

    async def json(self) -> Any:
        return self._parsed


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()

        async def handle_until_whole(request: Request) -> Response:
            """Nothing has been sent while a route runs, so it can start over on another replica."""
            for _ in range(_RESTARTS):
                with suppress(BrokenOffError):
                    return await handle(request)
            return await handle(request)

        async def handle_while_connected(request: Request) -> Response:
            try:
                parsed = _ParsedRequest(request, await read_json(request))
            except ClientDisconnect:
                return Response(status_code=_CLIENT_CLOSED_REQUEST)
            work = asyncio.create_task(handle_until_whole(parsed))
            # After the body, the only message left to receive is the disconnect.
            leaving = asyncio.ensure_future(request.receive())
            try:
                await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
                return work.result() if work.done() else Response(None, _CLIENT_CLOSED_REQUEST)
            finally:
                leaving.cancel()
                work.cancel()

        return handle_while_connected
