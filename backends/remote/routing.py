"""Which replica should get a prompt: the least loaded, unless another likely has it cached."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from cachetools import LRUCache

_BLOCK = 64
_REMEMBERED = 2**15
# A cached prompt is worth this many more running requests, or this share more under heavy load.
_CACHE_WORTH = 2.5
_CACHE_SHARE = 0.25


@dataclass(frozen=True)
class Route:
    prefixes: Sequence[int] = ()
    """A hash of the prompt up to the end of each block."""
    reply: int | None = None
    """Equal for all the calls of one reply, which stay on one replica whatever its load."""


def route(prompt: Sequence[Hashable], scope: str = "", reply: Hashable = None) -> Route:
    blocks = (prompt[start : start + _BLOCK] for start in range(0, len(prompt), _BLOCK))
    marks = list(accumulate(blocks, lambda last, block: hash((last, *block)), initial=hash(scope)))
    return Route(marks[1:], None if reply is None else hash((marks[-1], "reply", reply)))


class Traffic:
    """What one replica is doing, and what it has lately been sent."""

    def __init__(self) -> None:
        self.running = 0
        self.served = 0
        self._seen: LRUCache[int, None] = LRUCache(_REMEMBERED)

    def record(self, way: Route) -> None:
        self.served += 1
        # A prompt's start serves more requests than its end, so it is forgotten last.
        for mark in filter(None, (*reversed(way.prefixes), way.reply)):
            self._seen[mark] = None

    def forget(self) -> None:
        self._seen.clear()

    def cost(self, way: Route, *, resumes: bool) -> tuple[bool, float, int]:
        """The replica with the least gets the request."""
        cached = sum(mark in self._seen for mark in way.prefixes) / max(1, len(way.prefixes))
        worth = max(_CACHE_WORTH, _CACHE_SHARE * self.running)
        return not (resumes and way.reply in self._seen), self.running - worth * cached, self.served
