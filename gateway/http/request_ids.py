"""Gives every reply an id, under the names that the openai and typesafe SDKs read."""

import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = (b"x-request-id", b"x-typesafe-request-id")


class RequestIds:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                value = f"req_{uuid.uuid4().hex}".encode()
                message["headers"] = [*message["headers"], *((name, value) for name in _HEADERS)]
            await send(message)

        await self._app(scope, receive, send_with_id)
