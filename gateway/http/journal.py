"""The outermost layer: gives each request a record, and ends it with metrics and one log line."""

import logging
import re
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from backends.tickets import CURRENT
from gateway.http import pages
from gateway.http.admission import Admission
from gateway.http.metrics import Metrics
from gateway.http.records import CLIENT_LEFT, Record

logger = logging.getLogger(__name__)

ID_HEADERS = ("x-request-id", "x-typesafe-request-id")
_CALLERS_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
# What is polled, or fetched by the dozen, would drown the requests that matter.
_QUIET = frozenset({"/health", "/metrics", *pages.FILES})


class Journal:
    def __init__(self, app: ASGIApp, admission: Admission, metrics: Metrics) -> None:
        self._app = app
        self._admission = admission
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        record = Record(given if _CALLERS_ID.fullmatch(given) else f"req_{uuid.uuid4().hex}")
        scope["logitgate.record"] = record
        status = CLIENT_LEFT

        async def send_noting(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, record.has_sent_headers = message["status"], True
                message["headers"] = [*message["headers"], *_headers(record)]
            elif not message.get("more_body") and not record.error:
                record.status = status
            await send(message)

        previous = CURRENT.set(record.ticket)
        try:
            await self._app(scope, receive, send_noting)
        finally:
            CURRENT.reset(previous)
            self._admission.release(record)
            # The route's pattern, since a path is the user's text.
            route = getattr(scope.get("route"), "path", "")
            if record.outcome != "ok" or route not in _QUIET:
                self._metrics.finish(record, route)
                _log(record, route)


def _headers(record: Record) -> list[tuple[bytes, bytes]]:
    timing = ", ".join(f"{name};dur={1000 * s:.1f}" for name, s in record.seconds().items())
    headers = {**dict.fromkeys(ID_HEADERS, record.id), "server-timing": timing}
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def _log(record: Record, route: str) -> None:
    if not logger.isEnabledFor(logging.INFO):
        return
    ticket = record.ticket
    fields = {
        "id": record.id,
        "route": route,
        "status": record.status,
        "error": record.error,
        "model": record.model,
        "key": record.key,
        "prompt_tokens": ticket.prompt_tokens,
        "cached_tokens": ticket.cached_tokens,
        "completion_tokens": ticket.completion_tokens,
        **{f"{name}_ms": round(1000 * s, 1) for name, s in record.seconds().items()},
    }
    logger.info(record.outcome, extra={"fields": {k: v for k, v in fields.items() if v}})
