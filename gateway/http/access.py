"""Who may call the server. Every path is guarded unless it is named here."""

import hashlib
import hmac
import ipaddress
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.http import pages
from gateway.http.records import record_of
from schemas.config import ServerOptions
from schemas.errors import AuthenticationError, ForbiddenError

OPEN_PATHS = frozenset({"/health", "/openapi.json", *pages.FILES})


class Guard:
    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._digests = list(map(_digest, dict.fromkeys(options.api_key)))
        self._hosts = ["localhost", "*.localhost", options.host.lower(), *options.allowed_hosts]
        self._origins = options.allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in OPEN_PATHS:
            headers = Headers(scope=scope)
            if self._digests:
                self._check_key(headers, scope)
            else:
                self._check_page(headers)
        await self._app(scope, receive, send)

    def _check_key(self, headers: Headers, scope: Scope) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = _digest(key.strip())
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]
        if scheme.lower() != "bearer" or not any(matches):
            raise AuthenticationError(
                "Send one of this server's keys as `Authorization: Bearer KEY`."
            )
        record = record_of(scope)
        record.key = matches.index(True) + 1
        if len(matches) > 1:
            # Not the key's number: another gateway on the same upstream may count differently.
            record.ticket.tenant = given.hex()[:32]

    def _check_page(self, headers: Headers) -> None:
        """A browser tells which page sent a request, and under which name it reached us."""
        host = headers.get("host", "localhost").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        # A page can point a name of its own at this machine, but not an address.
        if not _is_address(name) and not any(fnmatchcase(name, each) for each in self._hosts):
            raise ForbiddenError(
                f"This server has no key, so it doesn't answer to the name `{name[:200]}`. "
                "Start it with --allowed-hosts or --api-key."
            )
        origin = headers.get("origin", f"http://{host}").lower()
        if origin.partition("://")[2] != host and {origin, "*"}.isdisjoint(self._origins):
            raise ForbiddenError(
                f"This server has no key, so it doesn't answer pages from `{origin[:200]}`. "
                "Start it with --allowed-origins."
            )


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them doesn't reveal a key's."""
    return hashlib.sha256(key.encode()).digest()
