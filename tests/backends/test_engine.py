import asyncio
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.base import Branch, Generation, Grammar, Sampling
from backends.local.devices import can_fuse
from backends.local.drafts import Drafter
from gateway.constraints.compiler import choice_ebnf
from schemas.errors import BackendError, UnavailableError
from tests.support.engines import (
    drain,
    ids_of,
    is_idle,
    poison,
    run_together,
    spied,
    tokens_of,
)
from tests.support.grammars import Language
from tests.support.models import END, SMOLLM, byte_vocabulary, load_backend, load_stock, save_tiny

GREEDY = Sampling(temperature=0)
STOPS = frozenset({END})


@pytest.fixture(scope="module")
def runner(loader, tmp_path_factory):
    return load_backend(loader, save_tiny(tmp_path_factory.mktemp("llama"), "llama")).engine.runner


def guided(options, seed=0, max_tokens=200):
    grammar = Grammar(choice_ebnf(options))
    return Generation([1, 2], max_tokens, Sampling(seed, temperature=50), STOPS, grammar=grammar)


def text_of(chunks):
    return b"".join(map(byte_vocabulary().text, ids_of(chunks))).decode()


@pytest.mark.parametrize(
    "options",
    [["no", "not sure"], ["yes", "yes please"], ["café", "cafè"], ["晴", "雨"], ["<end>", "\0"]],
)
async def test_every_choice_is_reachable_byte_for_byte(loader, runner, options):
    backend, _ = spied(loader, runner)
    results = await run_together(loader, backend, [guided(options, seed) for seed in range(40)])
    assert set(map(text_of, results)) == set(options)
    assert {chunks[-1].finish_reason for chunks in results} == {"stop"}


@settings(max_examples=60)
@given(st.lists(st.text(min_size=1, max_size=6) | st.text('"\\|\n#[]', min_size=1, max_size=4)))
def test_any_text_is_a_literal_choice(loader, runner, options):
    options = options or ['" | [a-z]* | "']
    backend, _ = spied(loader, runner)
    (chunks,) = asyncio.run(run_together(loader, backend, [guided(options)]))
    assert text_of(chunks) in options


async def run_grammar(loader, runner, ebnf, max_tokens=200, **fields):
    backend, spy = spied(loader, runner)
    generation = Generation([1, 2], max_tokens, GREEDY, STOPS, grammar=Grammar(ebnf), **fields)
    chunks = await drain(await backend.generate(generation))
    return chunks, [batch.size for batch in spy.batches]


@pytest.mark.parametrize(
    ("ebnf", "passes"),
    [
        ('root ::= "zq"', []),
        ('root ::= "alpha" | "omega"', [2]),
        ('root ::= "key: " [ab] ", other: " [ab] "}"', [2 + 5, 1 + 9]),
        ('root ::= "晴" ("é" | "è") "雨"', [2 + 3, 1]),
    ],
)
async def test_forced_text_costs_no_pass_of_its_own(loader, runner, ebnf, passes):
    chunks, sizes = await run_grammar(loader, runner, ebnf)
    assert (sizes, chunks[-1].finish_reason) == (passes, "stop")
    assert text_of(chunks) in Language(ebnf)


async def test_a_jump_stops_where_a_longer_token_could_follow(loader, runner):
    _, sizes = await run_grammar(loader, runner, 'root ::= "a no" [tw]')
    assert sizes[0] == 2 + 2, "`not` is a token, so the model writes `no` itself"
    _, sizes = await run_grammar(loader, runner, 'root ::= "a no" [vw]')
    assert sizes == [2 + 4]


async def test_a_jump_respects_max_tokens(loader, runner):
    chunks, _ = await run_grammar(loader, runner, 'root ::= "abcdef"', max_tokens=4)
    assert (text_of(chunks), chunks[-1].finish_reason) == ("abcd", "length")


@pytest.mark.parametrize("step_reads", [256, 3])
async def test_forced_tokens_get_their_real_logprobs(loader, runner, step_reads):
    grammar = Grammar('root ::= "key: " [ab] ", other: " [ab] "}"')
    backend, spy = spied(loader, runner, step_reads=step_reads)
    generation = Generation([1, 2], 50, GREEDY, STOPS, grammar=grammar, alternatives=2)
    chunks = await drain(await backend.generate(generation))
    assert step_reads == 3 or len(spy.batches) == 3
    (expected,) = await backend.score([Branch([1, 2], [ids_of(chunks)])])
    logprobs = [token.logprob for token in tokens_of(chunks)]
    assert logprobs == pytest.approx(expected.logprobs[0], abs=1e-4)
    assert (len(logprobs), chunks[-1].finish_reason) == (17, "stop")


async def test_a_reply_is_the_same_in_one_call_or_two(loader, runner):
    backend, _ = spied(loader, runner)
    sampling = Sampling(seed=5, temperature=0.7, frequency_penalty=2)
    whole = ids_of(await drain(await backend.generate(Generation([1, 2], 40, sampling))))
    rest = Generation([1, 2, *whole[:15]], 25, sampling, replied=15)
    assert ids_of(await drain(await backend.generate(rest))) == whole[15:]


async def test_a_grammar_with_slow_masks_fails_alone(loader, runner, monkeypatch):
    backend, _ = spied(loader, runner)
    slow = await backend.generate(guided(["ab", "cd"]))
    monkeypatch.setattr("backends.grammar_mask.MASK_OVERDRAFT_SECONDS", -1)
    free = await backend.generate(Generation([1, 2], 5))
    failed, chunks = await asyncio.gather(drain(slow), drain(free), return_exceptions=True)
    assert "too ambiguous" in str(failed)
    assert len(ids_of(chunks)) == 5


async def test_guided_and_free_requests_share_a_batch(loader, runner):
    free = Generation([1, 2], 6, Sampling(seed=3))
    backend, spy = spied(loader, runner)
    mixed = await run_together(loader, backend, [guided(["zq", "qz"]), free])
    assert len(spy.batches) == 6
    assert text_of(mixed[0]) in ("zq", "qz")
    assert ids_of(mixed[1]) == ids_of(await drain(await backend.generate(free)))


async def test_min_tokens_holds_back_the_stop_token(loader, runner):
    backend, _ = spied(loader, runner)
    eager = Sampling(temperature=0, logit_bias={END: 100})
    chunks = await drain(await backend.generate(Generation([1], 9, eager, STOPS, min_tokens=3)))
    assert ids_of(chunks).index(END) == 3
    assert chunks[-1].finish_reason == "stop"


async def test_scopes_share_nothing(loader, runner):
    backend, _ = spied(loader, runner)
    hits = []
    for scope in "aba":
        generation = Generation([1, 2, 3, 4], 1, cache_scope=scope)
        hits.append((await drain(await backend.generate(generation)))[0].cached_tokens)
    assert hits == [0, 0, 3]


async def test_closing_a_stream_stops_its_work_and_keeps_its_tokens(loader, runner):
    backend, _ = spied(loader, runner)
    stream = await backend.generate(Generation([1, 2, 3], 500, GREEDY))
    await anext(stream)
    await stream.aclose()
    assert is_idle(loader, backend.engine)
    assert len(backend.engine.scheduler.cache.match("", [1, 2, 3])) == 3


@pytest.mark.parametrize("fault", ["exception", "nan"])
async def test_a_failed_pass_poisons_nothing(loader, runner, fault, monkeypatch):
    generation = Generation([5, 6, 7, 8], 4, GREEDY)
    expected = await drain(await spied(loader, runner)[0].generate(generation))
    backend, _ = spied(loader, runner)

    def broken(batch):
        if fault == "exception":
            raise torch.OutOfMemoryError
        return torch.full((len(batch.reads), 260), torch.nan)

    with monkeypatch.context() as patch:
        patch.setattr(runner, "forward", broken)
        with pytest.raises(BackendError):
            await drain(await backend.generate(generation))
        with pytest.raises(BackendError):
            await backend.score([Branch([5, 6], [[7], [8, 9]])])
    assert await drain(await backend.generate(generation)) == expected
    assert is_idle(loader, backend.engine)


async def test_when_the_engine_dies_no_request_hangs(loader, runner, monkeypatch):
    backend, _ = spied(loader, runner)
    monkeypatch.setattr(backend.engine.scheduler, "plan", None)
    for _ in range(2):
        with pytest.raises(UnavailableError):
            await drain(await backend.generate(Generation([1], 4)))
    assert not await backend.is_healthy()


@pytest.mark.skipif(
    not can_fuse(torch.device("cpu"), torch.bfloat16), reason="oneDNN rounds by the batch's size"
)
async def test_in_bfloat16_a_reply_is_the_same_to_the_last_bit_however_it_ran(loader):
    runner = load_backend(loader, SMOLLM, dtype="bfloat16").engine.runner
    asked = Generation(list(range(300, 340)) * 3, 24, Sampling(seed=1, top_p=0.9), alternatives=0)
    others = [Generation([token] * 9, 12) for token in range(400, 405)]
    alone, _ = spied(loader, runner)
    first, cached = [await drain(await alone.generate(asked)) for _ in range(2)]
    busy, _ = spied(loader, runner, step_tokens=50, cheap_rows=100)
    *_, crowded = await run_together(loader, busy, [*others, asked])
    assert (first[0].cached_tokens, cached[0].cached_tokens) == (0, 119)
    assert tokens_of(first) == tokens_of(cached) == tokens_of(crowded)
    assert len(crowded) < len(first), "some drafts were right"


@settings(max_examples=40)
@given(
    seed=st.integers(0, 99),
    temperature=st.sampled_from([0, 0.3, 1]),
    penalty=st.sampled_from([0, 0.1]),
    ebnf=st.sampled_from([None, 'root ::= ([ab]{1,4} ", x")+']),
    alternatives=st.sampled_from([None, 1]),
    min_tokens=st.sampled_from([0, 9]),
    limits=st.fixed_dictionaries(
        {"step_tokens": st.integers(3, 40), "step_reads": st.integers(4, 40)}
    ),
)
def test_drafts_change_no_reply(
    loader, runner, seed, temperature, penalty, ebnf, alternatives, min_tokens, limits
):
    bias = {97: 9, 98: 8, END: 5}
    sampling = Sampling(seed, temperature=temperature, frequency_penalty=penalty, logit_bias=bias)
    rules = {"grammar": Grammar(ebnf)} if ebnf else {"min_tokens": min_tokens}
    generations = [
        Generation([*b"abab, xaaaa"][at:], 30, sampling, STOPS, alternatives=alternatives, **rules)
        for at in range(2)
    ]

    def replies(cheap_rows):
        backend, _ = spied(loader, runner, capacity=50, cheap_rows=cheap_rows, **limits)
        results = asyncio.run(run_together(loader, backend, generations))
        assert is_idle(loader, backend.engine)
        return [(tokens_of(chunks), chunks[-1].finish_reason) for chunks in results]

    assert replies(1000) == replies(0)


@pytest.mark.parametrize("max_tokens", [50, 55, 56])
async def test_a_reply_that_ends_in_forced_text_gets_no_draft(loader, runner, max_tokens):
    backend, spy = spied(loader, runner, cheap_rows=1000)
    grammar, sampling = Grammar('root ::= ([ab] "-key-value")+ "."'), Sampling(logit_bias={97: 99})
    await drain(
        await backend.generate(
            Generation([5], max_tokens, sampling, grammar=grammar, alternatives=0)
        )
    )
    assert max(len(span.slots) for batch in spy.batches for span in batch.spans) <= 1 + max_tokens


def test_drafts_grow_while_they_are_right_and_stop_when_they_are_not():
    def lengths(text, row_cost):
        drafter, counts = Drafter(), []
        for end in range(12, len(text)):
            counts.append(len(drafter.draft(text[:end], row_cost)))
            drafter.learn(text[end], None)
        return counts

    repeating, noise = [*range(10)] * 6, random.Random(0).choices(range(30), k=600)
    assert lengths(repeating, 0.1)[-1] == 15
    assert sum(lengths(noise, 0.1)[-100:]) < 30
    assert sum(lengths(noise, 0.5)) == 0


async def test_nan_from_one_chunk_does_not_stay_in_a_shared_prefix(loader, runner, monkeypatch):
    backend, _ = spied(loader, runner, step_tokens=8)
    poison(runner, 255, monkeypatch)
    with pytest.raises(BackendError):
        await drain(await backend.generate(Generation([1, 2, 3, 255, *range(10, 30)], 1)))
    assert len(ids_of(await drain(await backend.generate(Generation([1, 2, 3, 4], 2))))) == 2


async def test_a_hybrid_model_recomputes_nothing_while_others_prefill(loader, tmp_path):
    runner = load_backend(
        loader, save_tiny(tmp_path, "qwen3_5_text"), cache_tokens=512
    ).engine.runner
    backend, spy = spied(loader, runner, step_tokens=32)
    lengths = []
    runner._model.register_forward_pre_hook(
        lambda _, __, inputs: lengths.append(inputs["input_ids"].shape[1]), with_kwargs=True
    )
    generations = [Generation([5] * 200, 20, GREEDY), Generation([6] * 280, 1, GREEDY)]
    await run_together(loader, backend, generations)
    assert sum(lengths) == sum(batch.size for batch in spy.batches)


async def test_a_hybrid_models_copies_of_a_prompt_stay_within_the_cache(loader, tmp_path):
    backend = load_backend(loader, save_tiny(tmp_path, "qwen3_5_text"), cache_tokens=512)
    runner, held = backend.engine.runner, []
    runner._model.register_forward_pre_hook(
        lambda *_: held.append(sum(each.length for each in runner._snapshots.values()))
    )
    generations = [Generation([5] * 100, 4, Sampling(seed, temperature=9)) for seed in range(16)]
    await run_together(loader, backend, generations)
    assert 200 < max(held) <= 512 + 100, "the snapshot in the making may exceed the bound"


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "granite"])
async def test_in_bfloat16_scores_are_finer_than_its_logits(loader, tmp_path, family):
    backend = load_backend(loader, save_tiny(tmp_path, family), dtype="bfloat16")
    (scores,) = await backend.score([Branch([1, 2, 3], [[token] for token in range(260)])])
    logprobs = torch.tensor(scores.logprobs)[:, 0]
    assert logprobs.logsumexp(0).item() == pytest.approx(0, abs=1e-5)
    stock = load_stock(str(tmp_path))(torch.tensor([[1, 2, 3]])).logits[0, -1].log_softmax(0)
    assert (logprobs - stock).abs().mean() < 0.1
    # Granite scales its logits after the head, so they stay rounded and some are equal.
    assert (len(logprobs.unique()) == 260) == (family != "granite")
