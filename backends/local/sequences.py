"""What the scheduler moves, and what it hands to a runner.

A sequence is the tokens known and the slots computed so far. Prefill, a chunk of prefill, a cache
hit, a decode step and recomputation after preemption are all one case: close the gap.

A negative token is a placeholder for one that is still on the device: `~n` stands for the result of
the previous step's draw number n.
"""

from array import array
from dataclasses import dataclass, field
from typing import Any

from backends.base import Images
from backends.local.prefix_cache import Parent

MOST_RUNNING = 256
MOST_READS = 256
"""Of one pass. It bounds the memory for logits."""


class Sequence:
    def __init__(
        self,
        tokens: list[int],
        read_from: int,
        scope: str = "",
        images: Images | None = None,
        owner: object = None,
    ) -> None:
        self.tokens = tokens
        self.read_from = read_from
        """The first position whose logits are still wanted. All later ones are wanted too."""
        self.scope = scope if images is None else f"{images.digest}:{scope}"
        self.images = images
        self.owner = owner or object()
        """Equal for the sequences of one request."""
        self.slots = array("q")
        self.lane: int | None = None
        """While it runs, its row in the runner's table of paths. It is below `MOST_RUNNING`."""
        self.sent = 0
        """How many of its slots that row has."""
        self.cached_tokens: int | None = None
        """How many tokens it found computed when it was first admitted."""

    @property
    def tip(self) -> Parent:
        return self.slots[-1] if self.slots else self.scope

    @property
    def gap(self) -> int:
        return len(self.tokens) - len(self.slots)


@dataclass(slots=True)
class Span:
    """Positions `start` to `len(slots)` of one sequence. `slots` is its whole path.

    The lists are the sequence's own, so a runner must be done with them when `forward` returns.
    """

    tokens: list[int]
    slots: "array[int]"
    start: int
    lane: int
    sent: int
    images: Images | None = None


@dataclass
class Batch:
    """One forward pass. A span may attend to slots that an earlier span of the batch fills."""

    spans: list[Span] = field(default_factory=list)
    size: int = 0
    rows: dict[int, int] = field(default_factory=dict)
    """For each slot computed, its row in the concatenated spans."""
    fresh: dict[int, None] = field(default_factory=dict)
    """Slots filled for the first time, parents first. The rest are only run for their logits."""
    reads: dict[int, int] = field(default_factory=dict)
    """For each slot whose logits are wanted, its row in the runner's result."""
    drawn: Any = None
    """The tokens that placeholders stand for, on the device."""
