"""Random submits, steps, cancellations and failures, with the cache audited after each."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from backends.local.prefix_cache import PrefixCache
from backends.local.scheduler import Limits, Scheduler, Sequence

CAPACITY = 14


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        limits=st.builds(Limits, st.integers(1, 12), st.integers(1, 5), st.integers(1, 5)),
        resumable=st.sampled_from([1, 3]),
    )
    def start(self, limits, resumable):
        self.limits = limits
        self.cache = PrefixCache(CAPACITY)
        self.scheduler = Scheduler(self.cache, limits, lambda slot: slot % resumable == 0)
        self.memory = {}  # What a runner's cache would hold: slot -> scope and prefix.
        self.live = {}  # sequence -> (its final length, the next position it must read)

    @rule(
        tokens=st.lists(st.integers(0, 1), min_size=1, max_size=9),
        scope=st.sampled_from("ab"),
        extra=st.integers(0, 5),
        data=st.data(),
    )
    def submit(self, tokens, scope, extra, data):
        sequence = Sequence(tokens, data.draw(st.integers(0, len(tokens) - 1)), scope)
        self.live[sequence] = (len(tokens) + extra, sequence.read_from)
        self.scheduler.add(sequence)

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def cancel(self, data):
        self.finish(list(self.live)[data.draw(st.integers(0, len(self.live) - 1))])

    @precondition(lambda self: self.live)
    @rule()
    def fail(self):
        step = self.scheduler.plan()
        self.memory |= dict.fromkeys(step.batch.fresh, "garbage")
        self.scheduler.abandon(step)
        for sequence in step.members:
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
        assert {*self.scheduler.running, *self.scheduler.waiting} == set(self.live)
        assert len(self.scheduler.running) <= self.limits.running

    def teardown(self):
        for _ in range(2000):
            if not getattr(self, "live", None):
                return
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
