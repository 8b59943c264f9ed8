"""What every POST route needs: a bounded body, a deadline, and an end if the client leaves."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from gateway.http.admission import Admission
from gateway.http.bodies import read_json
from gateway.http.records import CLIENT_LEFT, record_of
from gateway.tasks import cancel
from schemas.errors import BrokenOffError, DeadlineError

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
                return Response(status_code=CLIENT_LEFT)
            work = asyncio.create_task(handle_until_whole(parsed))
            # After the body, the only message left to receive is the disconnect.
            leaving = asyncio.ensure_future(request.receive())
            try:
                await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
                return work.result() if work.done() else Response(status_code=CLIENT_LEFT)
            finally:
                leaving.cancel()
                if not work.done():  # It keeps its place in the queue until it has really ended.
                    await cancel(work)

        async def handle_in_time(request: Request) -> Response:
            admission: Admission = request.app.state.admission
            admission.check_rate(record_of(request.scope))
            try:
                async with asyncio.timeout(seconds := admission.options.request_timeout):
                    return await handle_while_connected(request)
            except TimeoutError:
                raise DeadlineError(seconds) from None

        return handle_in_time
