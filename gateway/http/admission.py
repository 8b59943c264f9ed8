"""How much the server takes on. Nothing waits here: past a bound, the answer is a 429."""

import math
import time
from collections import defaultdict

from gateway.http.records import Record
from schemas.config import ServerOptions
from schemas.errors import OverloadedError

# Large bodies in hand may add up to this many of the largest allowed. Small ones don't count.
_LARGEST_BODIES = 8
_SMALL_BODY_BYTES = 256 * 2**10


class Admission:
    def __init__(self, options: ServerOptions, max_body_bytes: int) -> None:
        self.options = options
        self.max_body_bytes = max_body_bytes
        self.by_model: defaultdict[str, set[Record]] = defaultdict(set)
        self._body_bytes: dict[Record, int] = {}
        self._paid_until: dict[int | None, float] = {}

    def check_rate(self, record: Record) -> None:
        """Each request costs its share of a minute, and a key may run a whole minute ahead."""
        if (limit := self.options.rate_limit) is None:
            return
        now = time.monotonic()
        paid_until = max(now, self._paid_until.get(record.key, now)) + 60 / limit
        if (excess := round(paid_until - now - 60, 6)) > 0:
            message = f"A key may make {limit} requests a minute."
            raise OverloadedError(message, retry_after=math.ceil(excess))
        self._paid_until[record.key] = paid_until

    def hold_body(self, record: Record, size: int) -> None:
        """`size` is all of it so far."""
        if size > _SMALL_BODY_BYTES:
            self._body_bytes[record] = size
            if sum(self._body_bytes.values()) > _LARGEST_BODIES * self.max_body_bytes:
                raise OverloadedError("The server is working on too many large requests.")

    def enter(self, record: Record, model: str) -> None:
        record.model = model
        admitted, limit = self.by_model[model], self.options.max_queue
        if record not in admitted and len(admitted) >= limit:
            raise OverloadedError(f"`{model}` already has {limit} requests, which is its limit.")
        admitted.add(record)

    def release(self, record: Record) -> None:
        self._body_bytes.pop(record, None)
        self.by_model[record.model].discard(record)
