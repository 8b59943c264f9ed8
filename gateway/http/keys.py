"""Requires one of the server's API keys, on every route that is not named here."""

import hashlib
import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from schemas.errors import AuthenticationError

_OPEN_PATHS = frozenset({"/health", "/docs", "/openapi.json"})


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = list(map(_digest, keys))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in _OPEN_PATHS or self._admits(scope):
            await self._app(scope, receive, send)
            return
        error = AuthenticationError(
            "Send one of this server's keys as `Authorization: Bearer KEY`."
        )
        await JSONResponse(error.body(), error.status, error.headers)(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        given = _digest(key.strip())
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]
        return scheme.lower() == "bearer" and any(matches)


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them doesn't reveal a key's."""
    return hashlib.sha256(key.encode()).digest()
