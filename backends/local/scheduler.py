"""Decides what each forward pass computes. It holds no tensors."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from backends.local.prefix_cache import PrefixCache
from backends.local.roster import Party, Roster
from backends.local.sequences import Batch, Sequence, Span

# A sequence with no more than this to compute is in mid-reply, and is part of every step.
_SHORT_GAP = 32
# A pass this small that runs out of memory won't be saved by halving it.
_FEWEST_TOKENS = 8


@dataclass
class Step[SequenceT: Sequence]:
    most_tokens: int
    batch: Batch = field(default_factory=Batch)
    members: dict[SequenceT, list[int]] = field(default_factory=dict)
    """Every sequence that advanced, with the rows of logits that it reads."""
    origins: dict[SequenceT, tuple[int, int]] = field(default_factory=dict)
    """How many slots each member had before, and its `read_from`."""
    is_retry: bool = False


@dataclass(frozen=True)
class Limits:
    step_tokens: int
    """Bounds a pass's time."""
    step_reads: int
    """Bounds the memory for logits."""
    running: int
    total_length: int | None = None
    """Bounds the running sequences' lengths, for a runner that copies what they share."""
    tokens_beside_replies: int | None = None
    """Bounds how long prompts hold up the replies that are in progress."""


class Scheduler[SequenceT: Sequence]:
    """No sequence may be longer than the cache, so one can always advance."""

    def __init__(
        self, cache: PrefixCache, limits: Limits, can_resume: Callable[[int], bool]
    ) -> None:
        self.cache = cache
        self.roster: Roster[SequenceT] = Roster()
        self.preemptions = 0
        self._limits = limits
        self._can_resume = can_resume
        self._retries: list[tuple[list[SequenceT], int]] = []
        self._free_lanes = list(reversed(range(limits.running)))

    def add(self, sequence: SequenceT) -> None:
        self.roster.add(sequence)

    def remove(self, sequence: SequenceT) -> None:
        """Its tokens stay cached until their slots are needed. Removing twice is harmless."""
        self.roster.remove(sequence)
        self._vacate(sequence)

    def plan(self) -> Step[SequenceT]:
        """The next pass. It is empty if every sequence waits for the results of the last one."""
        while self._retries:
            sequences, most_tokens = self._retries.pop()
            step: Step[SequenceT] = Step(most_tokens, is_retry=True)
            self._continue(sequences, step)
            if step.members:
                return step
        self._make_way()
        # Replies with much forced text could fill every step, so a quarter is kept from them.
        step = Step(self._limits.step_tokens - self._limits.step_tokens // 4)
        running = self.roster.running
        self._continue([each for each in running if each.gap <= _SHORT_GAP], step)
        step.most_tokens = self._limits.step_tokens
        if step.members and (beside := self._limits.tokens_beside_replies):
            step.most_tokens = min(step.most_tokens, step.batch.size + beside)
        admits = True
        for party in self.roster.in_turn(served=step.members):
            self._continue(party.running, step)
            admits = admits and self._admit(party, step)
        return step

    def resolve(self, sequence: SequenceT, token: int) -> None:
        """Names the token whose placeholder was just taken off the sequence's end."""
        slots, length = sequence.slots, len(sequence.tokens)
        if len(slots) > length and (twin := self.cache.rename(slots[-1], token)) != slots[-1]:
            # The trie has one slot for each prefix, so that later prompts find what follows it.
            self.rewind(sequence, length)
            self._move(sequence, [twin])

    def undo(self, step: Step[SequenceT]) -> None:
        """Takes back the last step that was planned and not yet undone."""
        for sequence, (computed, read_from) in step.origins.items():
            self._release(sequence, keep=computed)
            # Its pass may have failed before the runner had stored the path.
            sequence.read_from, sequence.sent = read_from, 0
        for slot in reversed(step.batch.fresh):
            self.cache.forget(slot)

    def retry(self, step: Step[SequenceT], *, needs_less: bool) -> bool:
        """Undoes a failed pass, and has it run again in halves. False if it can't be halved."""
        self.undo(step)
        members, size = list(step.members), step.batch.size
        if half := len(members) // 2:
            self._retries += [(members[half:], size), (members[:half], size)]
        elif needs_less and size > _FEWEST_TOKENS:
            self._retries.append((members, size // 2))
        else:
            return False
        return True

    def abandon(self, sequence: SequenceT) -> None:
        """Removes it and the slots that only it has used, which may hold NaN."""
        tip = sequence.tip
        self.remove(sequence)
        self.cache.prune(tip)

    def rewind(self, sequence: SequenceT, length: int) -> None:
        """Frees the slots of a wrong draft."""
        if len(sequence.slots) > length:
            tip = sequence.tip
            self._release(sequence, keep=length)
            self.cache.prune(tip)

    def _make_way(self) -> None:
        """A request with several running sequences gives some up to one that has none."""
        roster = self.roster
        while roster.owed and roster.running and roster.siblings(victim := roster.victim()):
            first = next(iter(roster.owed.waiting))
            # Each running sequence is about to take another slot.
            needed = len(first.tokens) + len(roster.running)
            if self._may_admit(first) and needed <= self.cache.available:
                return
            self._preempt(victim)

    def _continue(self, sequences: Iterable[SequenceT], step: Step[SequenceT]) -> None:
        for sequence in [each for each in sequences if each not in step.members]:
            while (
                sequence in self.roster.running
                and self._has_room(step)
                and not self._decode(sequence, step)
                and sequence.gap
                and not self._advance(sequence, step)
            ):
                self._preempt(self.roster.victim(spared=step.members))

    def _admit(self, party: Party[SequenceT], step: Step[SequenceT]) -> bool:
        """Starts what fits of its sequences. Returns whether other requests may start theirs."""
        while party.waiting:
            sequence = next(iter(party.waiting))
            may_start = self._may_admit(sequence)
            if may_start and not self._has_room(step):
                return False
            if not (may_start and self._advance(sequence, step)):
                return bool(party.running) or self.roster.turn_away(party)
            self.roster.start(sequence)
        return True

    def _has_room(self, step: Step[SequenceT]) -> bool:
        batch = step.batch
        return batch.size < step.most_tokens and len(batch.reads) < self._limits.step_reads

    def _may_admit(self, sequence: SequenceT) -> bool:
        limits, running = self._limits, self.roster.running
        if len(running) >= limits.running:
            return False
        if limits.total_length is None or not running:
            return True
        return sum(len(each.tokens) for each in (*running, sequence)) <= limits.total_length

    def _decode(self, sequence: SequenceT, step: Step[SequenceT]) -> bool:
        """A shortcut through `_advance` for one new token that is read, which is most of them."""
        batch, tokens, slots, lane = step.batch, sequence.tokens, sequence.slots, sequence.lane
        position = len(slots)
        if not 0 < position == sequence.read_from == len(tokens) - 1 or lane is None:
            return False
        if (slot := self.cache.insert(slots[-1], tokens[-1])) is None:
            return False
        slots.append(slot)
        batch.spans.append(Span(tokens, slots, position, lane, sequence.sent, sequence.images))
        batch.fresh[slot], batch.rows[slot] = None, batch.size
        batch.size += 1
        read = batch.reads[slot] = len(batch.reads)
        step.members[sequence], step.origins[sequence] = [read], (position, position)
        sequence.read_from = sequence.sent = position + 1
        return True

    def _advance(self, sequence: SequenceT, step: Step[SequenceT]) -> bool:
        """Adds the sequence's next tokens to the step, or returns False if the cache is full."""
        batch, tokens, computed = step.batch, sequence.tokens, len(sequence.slots)
        known = self.cache.match(sequence.tip, tokens[computed:])
        start = computed + self._skippable(known, sequence.read_from - computed, batch)
        end = min(
            len(tokens),
            start + step.most_tokens - batch.size,
            sequence.read_from + self._limits.step_reads - len(batch.reads),
        )
        start = min(start, end)
        self._move(sequence, known[: end - computed])
        # Room for all that is known, not just this chunk: a prefill that can't finish is waste.
        if len(tokens) - computed - len(known) > self.cache.available:
            self._release(sequence, keep=computed)
            return False

        self._compute(sequence, range(start, end), batch)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(start, sequence.read_from)
        step.origins[sequence] = computed, sequence.read_from
        step.members[sequence] = [
            batch.reads.setdefault(slot, len(batch.reads))
            for slot in sequence.slots[sequence.read_from :]
        ]
        sequence.read_from = max(sequence.read_from, end)
        return True

    def _compute(self, sequence: SequenceT, positions: range, batch: Batch) -> None:
        """Gives each position a row of the batch, and a slot if it has none."""
        tokens, slots, tip = sequence.tokens, sequence.slots, sequence.tip
        for token in tokens[len(slots) : positions.stop]:
            slot = self.cache.insert(tip, token)
            assert slot is not None
            slots.append(tip := slot)
            batch.fresh[slot] = None
        if positions:
            if sequence.lane is None:
                sequence.lane = self._free_lanes.pop()
            batch.spans.append(
                Span(tokens, slots, positions.start, sequence.lane, sequence.sent, sequence.images)
            )
            sequence.sent = len(slots)
            for row, slot in enumerate(slots[positions.start :], batch.size):
                batch.rows.setdefault(slot, row)
            batch.size += len(positions)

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
        sequence.sent = min(sequence.sent, keep)
        self.cache.pin(sequence.tip)
        self.cache.unpin(tip)

    def _vacate(self, sequence: SequenceT) -> None:
        self._release(sequence)
        if sequence.lane is not None:
            self._free_lanes.append(sequence.lane)
            sequence.lane = None

    def _preempt(self, sequence: SequenceT) -> None:
        self.roster.stop(sequence)
        self._vacate(sequence)
        self.preemptions += 1
