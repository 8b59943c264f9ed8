"""Random submits, steps, cancellations and failures, with the cache audited after each."""

import itertools
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from backends.local.prefix_cache import PrefixCache
from backends.local.scheduler import Limits, Scheduler
from backends.local.sequences import Sequence

CAPACITY = 14


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        limits=st.builds(
            Limits,
            st.integers(1, 12),
            st.integers(1, 5),
            st.integers(1, 5),
            tokens_beside_replies=st.sampled_from([None, 2]),
        ),
        resumable=st.sampled_from([1, 3]),
        short_gap=st.sampled_from([1, 32]),
    )
    def start(self, limits, resumable, short_gap):
        self.patch = pytest.MonkeyPatch()
        self.patch.setattr("backends.local.scheduler._SHORT_GAP", short_gap)
        self.limits = limits
        self.cache = PrefixCache(CAPACITY)
        self.scheduler = Scheduler(self.cache, limits, lambda slot: slot % resumable == 0)
        self.memory = {}  # What a runner's cache would hold: slot -> scope and prefix.
        self.live = {}  # sequence -> (its final length, the next position it must read)

    @rule(
        tokens=st.lists(st.integers(0, 1), min_size=1, max_size=9),
        scope=st.sampled_from("ab"),
        owner=st.sampled_from("xyz"),
        extra=st.integers(0, 5),
        data=st.data(),
    )
    def submit(self, tokens, scope, owner, extra, data):
        sequence = Sequence(tokens, data.draw(st.integers(0, len(tokens) - 1)), scope, None, owner)
        self.live[sequence] = (len(tokens) + extra, sequence.read_from)
        self.scheduler.add(sequence)

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def cancel(self, data):
        self.finish(list(self.live)[data.draw(st.integers(0, len(self.live) - 1))])

    @precondition(lambda self: self.live)
    @rule(needs_less=st.booleans())
    def fail(self, needs_less):
        step = self.scheduler.plan()
        self.memory |= dict.fromkeys(step.batch.fresh, "garbage")
        if not self.scheduler.retry(step, needs_less=needs_less):
            (sequence,) = step.members
            self.scheduler.abandon(sequence)
            del self.live[sequence]

    @precondition(lambda self: self.live)
    @rule(token=st.integers(0, 1))
    def step(self, token):
        step = self.scheduler.plan()
        batch = step.batch
        assert 0 < batch.size <= self.limits.step_tokens
        assert len(batch.reads) <= self.limits.step_reads
        scopes = {id(sequence.tokens): sequence.scope for sequence in step.members}
        rows = [
            (scopes[id(span.tokens)], *span.tokens[: position + 1])
            for span in batch.spans
            for position in range(span.start, len(span.slots))
        ]
        self.memory |= {slot: rows[batch.rows[slot]] for slot in batch.fresh}
        logits = [rows[batch.rows[slot]] for slot in batch.reads]
        for sequence, reads in step.members.items():
            length, position = self.live[sequence]
            for read in reads:
                position += 1
                assert logits[read] == (sequence.scope, *sequence.tokens[:position])
            self.live[sequence] = length, position
            if position == length:
                self.finish(sequence)
            elif position == len(sequence.tokens):
                sequence.tokens.append(token)

    def finish(self, sequence):
        self.scheduler.remove(sequence)
        del self.live[sequence]

    @invariant()
    def slots_hold_their_sequences_prefixes(self):
        for sequence in self.live:
            for length, slot in enumerate(sequence.slots, 1):
                assert self.memory[slot] == (sequence.scope, *sequence.tokens[:length])

    @invariant()
    def every_slot_is_held_or_available(self):
        held = Counter(slot for sequence in self.live for slot in sequence.slots)
        assert len(held) + self.cache.available == CAPACITY
        assert set(held) <= set(range(CAPACITY))
        roster = self.scheduler.roster
        waiting = [each for party in roster.parties.values() for each in party.waiting]
        assert Counter([*roster.running, *waiting]) == Counter(list(self.live))
        assert len(roster.running) <= self.limits.running

    def teardown(self):
        for _ in range(2000):
            if not getattr(self, "live", None):
                return getattr(self, "patch", pytest.MonkeyPatch()).undo()
            self.step(0)
        raise AssertionError("the sequences never finish")


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=150, stateful_step_count=40)


def cached(cache, tokens):
    tip = ""
    for token in tokens:
        tip = cache.insert(tip, token)
    cache.unpin(tip)


def test_the_least_recently_used_tokens_go_first_and_from_the_end():
    cache = PrefixCache(6)
    cached(cache, [1, 2, 3])
    cached(cache, [4, 5, 6])
    tip = cache.match("", [1, 2, 3])[-1]
    cache.pin(tip)
    cache.unpin(tip)
    cached(cache, [7, 8])
    lengths = [len(cache.match("", tokens)) for tokens in ([1, 2, 3], [4, 5, 6], [7, 8])]
    assert lengths == [3, 1, 2]


def test_running_sequences_decode_while_a_long_prompt_is_read():
    scheduler = Scheduler(PrefixCache(100), Limits(8, 8, 8), lambda slot: True)
    chatting, long = Sequence([1], 0), Sequence([2] * 50, 49)
    scheduler.add(chatting)
    scheduler.add(long)
    for _ in range(5):
        assert scheduler.plan().members == {chatting: [0], long: []}
        chatting.tokens.append(1)


def steps_until_read(scheduler, sequence, before_each=lambda: None):
    """Every other sequence goes on for ever."""
    scheduler.add(sequence)
    for count in range(1, 100):
        before_each()
        members = scheduler.plan().members
        if members.get(sequence):
            return count
        for each, reads in members.items():
            each.tokens += [count] * bool(reads)
    raise AssertionError("it starves")


@pytest.mark.parametrize(
    ("huge", "capacity", "steps"),
    [
        pytest.param([[1] * 5000], 10_000, 2, id="a long prompt"),
        pytest.param([[1, token] for token in range(500)], 10_000, 2, id="every running place"),
        pytest.param([[token] * 60 for token in range(50)], 200, 2, id="the whole cache"),
    ],
)
def test_a_huge_request_holds_up_a_small_one_for_a_step_or_two(huge, capacity, steps):
    scheduler = Scheduler(PrefixCache(capacity), Limits(64, 8, 8), lambda slot: True)
    for tokens in huge:
        scheduler.add(Sequence([*tokens], len(tokens) - 1, owner="huge"))
    for _ in range(4):
        for each, reads in scheduler.plan().members.items():
            each.tokens += [7] * bool(reads)
    assert steps_until_read(scheduler, Sequence([999] * 30, 29)) <= steps


def test_small_requests_pass_a_prompt_that_waits_for_room_but_not_for_ever():
    scheduler = Scheduler(PrefixCache(100), Limits(64, 8, 8), lambda slot: True)
    chat, huge, small, later = (Sequence([n] * n, n - 1) for n in (20, 95, 10, 11))
    assert steps_until_read(scheduler, chat) == 1
    chat.tokens.append(1)
    scheduler.add(huge)
    assert list(scheduler.plan().members) == [chat]
    chat.tokens.append(1)
    assert steps_until_read(scheduler, small) == 1
    small.tokens.append(1)
    scheduler.remove(chat)
    scheduler.add(later)
    assert list(scheduler.plan().members) == [small]
    scheduler.remove(small)
    assert list(scheduler.plan().members) == [huge]


def test_a_flood_of_small_requests_halves_a_long_prompts_pace_at_worst():
    scheduler = Scheduler(PrefixCache(10_000), Limits(64, 64, 64), lambda slot: True)
    long, numbers = Sequence([1] * 640, 639), itertools.count(2)

    def flood():
        for sequence in [each for each in scheduler.roster.running if each is not long]:
            scheduler.remove(sequence)
        for _ in range(8):
            scheduler.add(Sequence([next(numbers)] * 16, 15))

    assert steps_until_read(scheduler, long, flood) == 19


def test_a_long_prompt_takes_smaller_steps_while_a_reply_is_in_progress():
    limits = Limits(64, 8, 8, tokens_beside_replies=16)
    scheduler = Scheduler(PrefixCache(1000), limits, lambda slot: True)
    chat = Sequence([1], 0)
    assert steps_until_read(scheduler, chat) == 1
    chat.tokens.append(1)
    scheduler.add(Sequence([2] * 500, 499))
    assert scheduler.plan().batch.size == 1 + 16
    scheduler.remove(chat)
    assert scheduler.plan().batch.size == 64
