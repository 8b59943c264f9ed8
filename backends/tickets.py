"""One request as the layers below it see it: who takes turns with whom, and what it has used."""

import time
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(eq=False)
class Ticket:
    """Times are those of `time.monotonic`."""

    tenant: str = ""
    """Of fixed length, and different for each API key. Empty unless there are several."""
    queued_at: float | None = None
    started_at: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    jumped_tokens: int = 0
    budgets_hit: int = 0

    def queue(self) -> None:
        self.queued_at = self.queued_at or time.monotonic()

    def start(self) -> None:
        self.started_at = self.started_at or time.monotonic()

    @property
    def queue_seconds(self) -> float | None:
        """From its first call on a backend until that began to run."""
        return self.queued_at and self.started_at and self.started_at - self.queued_at


CURRENT: ContextVar[Ticket] = ContextVar("ticket")
"""A request's tasks inherit it, however many backend calls they make."""


def current_ticket() -> Ticket:
    """Outside a server's request, each call is a request of its own."""
    return CURRENT.get(None) or Ticket()
