"""An engine that works one step ahead gives what one that waits for each step gives."""

import asyncio
import random
import zlib
from array import array
from collections import defaultdict

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.base import Branch, Generation, Grammar, Sampling
from backends.grammar_compiler import GrammarCompiler
from backends.local.engine import LanguageEngine
from backends.local.jobs import Decoding, Scoring
from backends.local.scheduler import Limits
from backends.local.worker import Mailbox
from schemas.errors import BackendError
from tests.support.engines import ids_of, run_together, spied, tokens_of
from tests.support.models import END, VOCABULARY_SIZE, byte_vocabulary, load_backend, save_tiny

CAPACITY, POISON = 40, 255
# Few tokens are likely, so that replies repeat themselves and each other.
BIAS = {97: 9, 98: 8, END: 5, POISON: -100}


class HashingRunner:
    """Its logits depend on what the slots of a path hold, so any slip in the cache changes them."""

    capacity = CAPACITY

    def __init__(self, faults):
        self.placeholders = 0
        self._faults, self._cache, self._paths = faults, {}, defaultdict(list)

    def can_resume(self, slot):
        return True

    def exact(self, rows, tokens):
        return None

    def forward(self, batch):
        if self._faults and batch.size > 8 and self._faults.random() < 0.3:
            self._cache |= dict.fromkeys(batch.fresh, POISON)
            raise torch.OutOfMemoryError
        texts = {}
        for span in batch.spans:
            path = self._paths[span.lane]
            path[span.sent :] = span.slots[span.sent :]
            for position in range(span.start, len(span.slots)):
                if (token := span.tokens[position]) < 0:
                    token, self.placeholders = int(batch.drawn[~token]), self.placeholders + 1
                if path[position] in batch.fresh:
                    self._cache[path[position]] = token
                texts[path[position]] = [self._cache[slot] for slot in path[: position + 1]]
        logits = torch.stack([self._logits(texts[slot]) for slot in batch.reads or list(texts)[:1]])
        return logits + (torch.nan if any(POISON in each for each in texts.values()) else 0)

    def _logits(self, text):
        generator = torch.Generator().manual_seed(zlib.crc32(array("q", text)))
        return torch.randn(VOCABULARY_SIZE, generator=generator)


requests = st.fixed_dictionaries(
    {
        "prompt": st.lists(st.sampled_from([97, 97, 97, 98, 98, 44]), min_size=1, max_size=12),
        "kind": st.sampled_from(["free", "free", "grammar", "score", "poisoned", "turns bad"]),
        "max_tokens": st.integers(1, 20),
        "temperature": st.sampled_from([0, 1]),
        "penalty": st.sampled_from([0, 0.3]),
        "alternatives": st.sampled_from([None, 2]),
        "arrives": st.integers(0, 9),
        "leaves": st.sampled_from([None, None, None, 1, 4]),
    }
)


def make_job(grammars, prompt, kind, max_tokens, temperature, penalty, alternatives, **_):
    if kind == "score":
        job = Scoring(Branch(prompt, []), prompt[:3], "", Mailbox())
        job.endings += [97, 98]
        return job
    bias = BIAS | {POISON: 9} if kind == "turns bad" else BIAS
    sampling = Sampling(temperature=temperature, frequency_penalty=penalty, logit_bias=bias)
    prompt = [*prompt, POISON, 97] if kind == "poisoned" else prompt
    asked = Generation(prompt, max_tokens, sampling, frozenset({END}), alternatives=alternatives)
    job = Decoding(asked, Mailbox())
    if kind == "grammar":
        job.constrain(grammars.mask(Grammar('root ::= ([ab]{1,4} ", x"){1,3}')), jumps=True)
    return job


async def outcomes(engine, grammars, asked):
    """For each request that stays to the end, all that it was told."""
    jobs = [make_job(grammars, **each) for each in asked]
    letters = defaultdict(list)
    for step in range(2000):
        for job, each in zip(jobs, asked, strict=True):
            if step == each["arrives"]:
                engine.add(job)
            if each["leaves"] and step == each["arrives"] + each["leaves"]:
                engine.remove(job)
        if engine.busy:
            for mailbox, item in engine.step():
                letters[mailbox].append(item)
        elif step > 13:
            break
    assert (engine.busy, engine.scheduler.cache.available) == (False, CAPACITY)
    stayed = (job for job, each in zip(jobs, asked, strict=True) if not each["leaves"])
    return [_outcome(job, letters[job.mailbox]) for job in stayed]


def _outcome(job, letters):
    if isinstance(letters[-1], BackendError):
        assert POISON in job.tokens
        return "failed"
    if isinstance(job, Scoring):
        return job.logprobs, letters
    return tokens_of(letters), letters[-1].finish_reason


def test_working_ahead_changes_no_result(loader):
    grammars, placeholders = GrammarCompiler(byte_vocabulary(), loader.sandbox), []

    @settings(max_examples=200)
    @given(
        asked=st.lists(requests, min_size=1, max_size=6),
        limits=st.builds(Limits, st.integers(3, 30), st.integers(2, 20), st.integers(1, 6)),
        pass_seconds=st.sampled_from([0, 0.0012, 0.003]),
        fault_seed=st.none() | st.integers(0, 99),
    )
    def check(asked, limits, pass_seconds, fault_seed):
        runner = HashingRunner(None if fault_seed is None else random.Random(fault_seed))
        ahead = LanguageEngine(runner, limits, cheap_rows=50, pass_seconds=pass_seconds)
        plain = LanguageEngine(HashingRunner(None), Limits(99, 99, 1))
        actual, expected = (asyncio.run(outcomes(each, grammars, asked)) for each in (ahead, plain))
        assert actual == expected
        placeholders.append(runner.placeholders)

    check()
    assert sum(map(bool, placeholders)) > 60


async def test_a_reply_that_was_written_ahead_is_cached_for_the_next_turn(loader, tmp_path):
    runner = load_backend(loader, save_tiny(tmp_path, "llama")).engine.runner
    backend, spy = spied(loader, runner, pass_seconds=0)
    short, long = (Generation([1, 2], count, Sampling(temperature=0)) for count in (4, 9))
    await run_together(loader, backend, [short])
    one, other = await run_together(loader, backend, [long, long])
    assert any(span.tokens[-1] < 0 for batch in spy.batches for span in batch.spans)
    (expected,) = await run_together(loader, spied(loader, runner)[0], [long])
    assert ids_of(one) == ids_of(other) == ids_of(expected)
    (turn,) = await run_together(loader, backend, [Generation([1, 2, *ids_of(one), 7], 1)])
    assert turn[0].cached_tokens == 2 + 8
