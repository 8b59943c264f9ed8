"""Decides what each forward pass computes. It holds no tensors.

A sequence is the tokens known and the slots computed so far. Prefill, a chunk of prefill, a cache
hit, a decode step and recomputation after preemption are all one case: close the gap.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from backends.base import Images
from backends.local.prefix_cache import Parent, PrefixCache


class Sequence:
    def __init__(
        self, tokens: list[int], read_from: int, scope: str = "", images: Images | None = None
    ) -> None:
        self.tokens = tokens
        self.read_from = read_from
        """The first position whose logits are still wanted. All later ones are wanted too."""
        self.scope = scope if images is None else f"{images.digest}:{scope}"
        self.images = images
        self.slots = array("q")
        self.cached_tokens: int | None = None
        """How many tokens it found computed when it was first admitted."""

    @property
    def tip(self) -> Parent:
        return self.slots[-1] if self.slots else self.scope


SequenceT = TypeVar("SequenceT", bound=Sequence)


@dataclass(frozen=True, slots=True)
class Span:
    """Positions `start` to `len(slots)` of one sequence. `slots` is its whole path."""

    tokens: list[int]
    slots: "array[int]"
    start: int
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


@dataclass
class Step(Generic[SequenceT]):
    batch: Batch = field(default_factory=Batch)
    members: dict[SequenceT, list[int]] = field(default_factory=dict)
    """Every sequence that advanced, with the rows of logits that it reads."""


@dataclass(frozen=True)
class Limits:
    step_tokens: int
    """Bounds a pass's time, and so how long a prefill holds up the running streams."""
    step_reads: int
    """Bounds the memory for logits."""
    running: int
    total_length: int | None = None
    """Bounds the running sequences' lengths, for a runner that copies what they share."""


class Scheduler(Generic[SequenceT]):
    """First come, first served; when the cache is full, the newest sequence gives way.

    No sequence may be longer than the cache, so the oldest can always advance.
    """

    def __init__(
        self, cache: PrefixCache, limits: Limits, can_resume: Callable[[int], bool]
    ) -> None:
        self.cache = cache
        self.waiting: OrderedDict[SequenceT, None] = OrderedDict()
        self.running: dict[SequenceT, None] = {}
        self.preemptions = 0
        self._limits = limits
        self._can_resume = can_resume

    def add(self, sequence: SequenceT) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: SequenceT) -> None:
        """Its tokens stay cached until their slots are needed. Removing twice is harmless."""
        self.waiting.pop(sequence, None)
        self.running.pop(sequence, None)
        self._release(sequence)

    def plan(self) -> Step[SequenceT]:
        step: Step[SequenceT] = Step()
        for sequence in list(self.running):
            while sequence in self.running and self._has_room(step.batch):
                if self._advance(sequence, step):
                    break
                self._preempt(next(reversed(self.running)))
        while self.waiting and self._has_room(step.batch):
            sequence = next(iter(self.waiting))
            if not self._may_admit(sequence) or not self._advance(sequence, step):
                break
            del self.waiting[sequence]
            self.running[sequence] = None
        return step

    def abandon(self, step: Step[SequenceT]) -> None:
        """Drops the sequences of a failed pass, and their slots: earlier ones may hold NaN too."""
        tips = [sequence.tip for sequence in step.members]
        for sequence in step.members:
            self.remove(sequence)
        for tip in [*reversed(step.batch.fresh), *tips]:
            self.cache.prune(tip)

    def _has_room(self, batch: Batch) -> bool:
        return batch.size < self._limits.step_tokens and len(batch.reads) < self._limits.step_reads

    def _may_admit(self, sequence: SequenceT) -> bool:
        limits = self._limits
        if len(self.running) >= limits.running:
            return False
        if limits.total_length is None or not self.running:
            return True
        return sum(len(each.tokens) for each in (*self.running, sequence)) <= limits.total_length

    def _advance(self, sequence: SequenceT, step: Step[SequenceT]) -> bool:
        """Adds the sequence's next tokens to the step, or returns False if the cache is full."""
        batch, tokens, computed = step.batch, sequence.tokens, len(sequence.slots)
        known = self.cache.match(sequence.tip, tokens[computed:])
        start = computed + self._skippable(known, sequence.read_from - computed, batch)
        end = min(
            len(tokens),
            start + self._limits.step_tokens - batch.size,
            sequence.read_from + self._limits.step_reads - len(batch.reads),
        )
        start = min(start, end)
        self._move(sequence, known[: end - computed])
        # Room for all that is known, not just this chunk: a prefill that can't finish is waste.
        if len(tokens) - computed - len(known) > self.cache.available:
            self._release(sequence, keep=computed)
            return False

        for token in tokens[len(sequence.slots) : end]:
            sequence.slots.append(self.cache.insert(sequence.tip, token))
            batch.fresh[sequence.slots[-1]] = None
        if start < end:
            batch.spans.append(Span(tokens, sequence.slots[:], start, sequence.images))
            for row, slot in enumerate(sequence.slots[start:], batch.size):
                batch.rows.setdefault(slot, row)
            batch.size += end - start
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(start, sequence.read_from)
        step.members[sequence] = [
            batch.reads.setdefault(slot, len(batch.reads))
            for slot in sequence.slots[sequence.read_from :]
        ]
        sequence.read_from = max(sequence.read_from, end)
        return True

    def _skippable(self, known: list[int], unread: int, batch: Batch) -> int:
        """How many of the cached slots need no row of their own."""
        # Logits aren't cached, so a position that is read is skipped only if this pass has it.
        count = min(len(known), unread)
        while count < len(known) and known[count] in batch.rows:
            count += 1
        while count and not (known[count - 1] in batch.rows or self._can_resume(known[count - 1])):
            count -= 1
        return count

    def _move(self, sequence: SequenceT, onto: list[int]) -> None:
        if onto:
            self.cache.pin(onto[-1])
            self.cache.unpin(sequence.tip)
            sequence.slots.extend(onto)

    def _release(self, sequence: SequenceT, keep: int = 0) -> None:
        tip = sequence.tip
        del sequence.slots[keep:]
        self.cache.pin(sequence.tip)
        self.cache.unpin(tip)

    def _preempt(self, sequence: SequenceT) -> None:
        self.remove(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1
