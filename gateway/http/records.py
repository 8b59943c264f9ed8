"""What is known of one request, for admission, the log and the metrics. It holds no user's text."""

import time
from dataclasses import dataclass, field
from typing import Literal

from starlette.types import Scope

from backends.tickets import Ticket
from schemas.errors import LogitgateError

CLIENT_LEFT = 499

Outcome = Literal["ok", "refused", "failed", "cancelled"]


@dataclass(eq=False)
class Record:
    id: str
    ticket: Ticket = field(default_factory=Ticket)
    arrived_at: float = field(default_factory=time.monotonic)
    first_token_at: float | None = None
    key: int | None = None
    """Its place among the server's keys, from 1."""
    model: str = ""
    has_sent_headers: bool = False
    status: int = CLIENT_LEFT
    """An error's, even if it came after the headers."""
    error: str | None = None

    def fail(self, error: LogitgateError) -> None:
        self.status, self.error = error.status, error.code or error.kind

    @property
    def outcome(self) -> Outcome:
        if self.status == CLIENT_LEFT:
            return "cancelled"
        return "ok" if self.status < 400 else "refused" if self.status < 500 else "failed"

    def seconds(self) -> dict[str, float]:
        """Each stage that the request has been through, and the time until now."""
        ticket, arrived = self.ticket, self.arrived_at
        handed_over = ticket.queued_at or ticket.started_at
        stages = {
            "prepare": handed_over and handed_over - arrived,
            "queue": ticket.queue_seconds,
            "first_token": self.first_token_at and self.first_token_at - arrived,
            "total": time.monotonic() - arrived,
        }
        return {name: seconds for name, seconds in stages.items() if seconds is not None}


def record_of(scope: Scope) -> Record:
    record: Record = scope["logitgate.record"]
    return record
