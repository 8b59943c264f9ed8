"""In float32 the engine equals stock transformers, so a mismatch is a bug and not rounding."""

import random
from dataclasses import dataclass

import pytest
import torch

from backends.base import Branch, Generation, Sampling
from backends.local.drafts import Drafter
from backends.local.runners.flat import FlatRunner
from backends.local.runners.fused import FusedRunner
from backends.local.runners.native import NativeRunner
from tests.support.engines import ids_of, is_idle, run_together, spied, tokens_of
from tests.support.models import FAMILIES, SMOLLM, load_backend, load_stock, save_tiny

NATIVE = {"qwen3_5_text", "gpt_oss", "llama4_text", "bloom", "mamba", "phi3"}
FUSED = {"llama", "mistral", "qwen2", "qwen3", SMOLLM}
NEW_TOKENS = 8
TOLERANCE = 2e-4

# The tiny models' windows are 16 tokens and LongRoPE switches at 24: prompts stay below, cross
# while decoding, and start above.
_tokens = random.Random(0).choices(range(3, 250), k=120)
PROMPTS = [_tokens[:41], _tokens[41:45], _tokens[45:57], _tokens[:30] + _tokens[60:66]]
PROMPTS.append(_tokens[70:90])


@dataclass
class Subject:
    name: str
    runner: object
    stock: object
    replies: list

    def logprobs(self, tokens):
        return self.stock(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)

    def reply(self, prompt):
        """Greedy tokens and their distributions, each from a whole pass with no cache."""
        tokens, rows = [], []
        for _ in range(NEW_TOKENS):
            rows.append(self.logprobs(prompt + tokens)[-1])
            tokens.append(int(rows[-1].argmax()))
        return tokens, rows


@pytest.fixture(scope="module", params=[*FAMILIES, SMOLLM])
def subject(request, loader, tmp_path_factory):
    name = request.param
    source = name if name == SMOLLM else save_tiny(tmp_path_factory.mktemp(name), name)
    subject = Subject(name, load_backend(loader, source).engine.runner, load_stock(source), [])
    subject.replies = [subject.reply(prompt) for prompt in PROMPTS]
    return subject


def greedy(prompt):
    return Generation(prompt, NEW_TOKENS, Sampling(temperature=0), alternatives=5)


def assert_same(results, expected):
    for chunks, (tokens, rows) in zip(results, expected, strict=True):
        assert ids_of(chunks) == tokens
        for token, row in zip(tokens_of(chunks), rows, strict=True):
            assert token.logprob == pytest.approx(row[token.id].item(), abs=TOLERANCE)
            top = [logprob for _, logprob in token.alternatives]
            assert top == pytest.approx(row.topk(5).values.tolist(), abs=TOLERANCE)


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "granite", "mamba"])
def test_half_precision_changes_no_familys_runner(loader, tmp_path, family):
    backend = load_backend(loader, save_tiny(tmp_path, family), dtype="bfloat16")
    assert type(backend.engine.runner) is (NativeRunner if family in NATIVE else FlatRunner)


def test_each_family_gets_the_fastest_runner_that_is_exact(subject):
    fastest = FusedRunner if subject.name in FUSED else FlatRunner
    assert type(subject.runner) is (NativeRunner if subject.name in NATIVE else fastest)


async def test_alone(subject, loader):
    for prompt, expected in zip(PROMPTS, subject.replies, strict=True):
        backend, spy = spied(loader, subject.runner)
        assert_same(await run_together(loader, backend, [greedy(prompt)]), [expected])
        assert [batch.size for batch in spy.batches] == [len(prompt)] + [1] * (NEW_TOKENS - 1)


async def test_batched(subject, loader):
    backend, spy = spied(loader, subject.runner)
    assert_same(await run_together(loader, backend, map(greedy, PROMPTS)), subject.replies)
    assert [len(batch.spans) for batch in spy.batches] == [len(PROMPTS)] * NEW_TOKENS
    assert spy.batches[0].size == sum(map(len, PROMPTS)) - 30, "the shared prefix ran once"


async def test_chunked(subject, loader):
    backend, spy = spied(loader, subject.runner, step_tokens=7)
    assert_same(await run_together(loader, backend, map(greedy, PROMPTS)), subject.replies)
    assert max(batch.size for batch in spy.batches) == 7


async def test_cached(subject, loader):
    backend, spy = spied(loader, subject.runner)
    prompt, (reply, _) = PROMPTS[0], subject.replies[0]
    await run_together(loader, backend, [greedy(prompt)])

    spy.batches.clear()
    again = await run_together(loader, backend, [greedy(prompt)])
    assert_same(again, subject.replies[:1])
    assert (again[0][0].cached_tokens, spy.batches[0].size) == (len(prompt) - 1, 1)

    next_turn = [*prompt, *reply, 5, 6, 7]
    longer = await run_together(loader, backend, [greedy(next_turn)])
    assert_same(longer, [subject.reply(next_turn)])
    assert longer[0][0].cached_tokens == len(prompt) + NEW_TOKENS - 1

    sibling = await run_together(loader, backend, [greedy(PROMPTS[3])])
    assert_same(sibling, subject.replies[3:4])
    assert sibling[0][0].cached_tokens == (0 if subject.name in NATIVE else 30)


async def test_preempted(subject, loader):
    backend, _ = spied(loader, subject.runner, capacity=64)
    assert_same(await run_together(loader, backend, map(greedy, PROMPTS)), subject.replies)
    assert backend.engine.scheduler.preemptions > 0
    assert is_idle(loader, backend.engine)


async def test_drafted(subject, loader, monkeypatch):
    if subject.name in NATIVE:
        pytest.skip("it can't take a wrong draft back")
    texts = [p + reply for p, (reply, _) in zip(PROMPTS, subject.replies, strict=True)]

    def two_right_and_two_wrong(_, tokens, row_cost):
        text = next(each for each in texts if each[: len(tokens)] == tokens)
        return [*text[len(tokens) :][:2], 1, 1]

    monkeypatch.setattr(Drafter, "draft", two_right_and_two_wrong)
    backend, spy = spied(loader, subject.runner, cheap_rows=1)
    assert_same(await run_together(loader, backend, map(greedy, PROMPTS)), subject.replies)
    assert len(spy.batches) == 4, "1, 3, 3 and 1 tokens"
    assert is_idle(loader, backend.engine)


@pytest.mark.parametrize(("step_tokens", "step_reads"), [(512, 256), (9, 3)])
async def test_scores(subject, loader, step_tokens, step_reads):
    options = [[9], [9, 8, 7], [9, 8, 6, 5, 4], [10, 11], [12]]
    branches = [Branch(PROMPTS[0], options), Branch(PROMPTS[3], options[1:3])]
    backend, spy = spied(loader, subject.runner, step_tokens=step_tokens, step_reads=step_reads)
    for branch, scores in zip(branches, await backend.score(branches), strict=True):
        for option, logprobs in zip(branch.continuations, scores.logprobs, strict=True):
            rows = subject.logprobs([*branch.context, *option])[len(branch.context) - 1 : -1]
            expected = rows[range(len(option)), option].tolist()
            assert logprobs == pytest.approx(expected, abs=TOLERANCE)
    if step_tokens == 512:
        assert [batch.size for batch in spy.batches] == [41 + 5 + 6 + 4], "one pass over the tree"


async def test_a_prompt_of_many_attention_blocks(subject, loader):
    prompt = random.Random(1).choices(range(3, 250), k=300)
    backend, _ = spied(loader, subject.runner, step_tokens=200)
    generation = Generation(prompt, 1, Sampling(temperature=0), alternatives=5)
    row = subject.logprobs(prompt)[-1]
    assert_same(await run_together(loader, backend, [generation]), [([int(row.argmax())], [row])])


async def test_a_prompt_that_begins_another_in_the_same_step(subject, loader):
    prompts = [PROMPTS[0], PROMPTS[0][:20]]
    backend, _ = spied(loader, subject.runner)
    expected = [subject.replies[0], subject.reply(prompts[1])]
    assert_same(await run_together(loader, backend, map(greedy, prompts)), expected)
