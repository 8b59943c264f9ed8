import asyncio

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.base import Branch, Generation, Sampling
from backends.local import sampling
from gateway.chat.choices import choice_grammar
from schemas.errors import BackendError, UnavailableError
from tests.support.engines import drain, ids_of, is_idle, run_together, spied
from tests.support.models import END, SMOLLM, byte_vocabulary, load_backend, save_tiny

GREEDY = Sampling(temperature=0)
STOPS = frozenset({END})


@pytest.fixture(scope="module")
def runner(loader, tmp_path_factory):
    return load_backend(loader, save_tiny(tmp_path_factory.mktemp("llama"), "llama")).engine.runner


def guided(options, seed=0, max_tokens=200):
    grammar = choice_grammar(options)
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


async def test_a_whole_choice_needs_no_step_for_its_stop_token(loader, runner):
    backend, spy = spied(loader, runner)
    (chunks,) = await run_together(loader, backend, [guided(["zq"], max_tokens=2)])
    assert (text_of(chunks), chunks[-1].finish_reason, len(spy.batches)) == ("zq", "stop", 2)


async def test_guided_and_free_requests_share_a_batch(loader, runner):
    free = Generation([1, 2], 6, Sampling(seed=3))
    backend, spy = spied(loader, runner)
    mixed = await run_together(loader, backend, [guided(["zq"]), free])
    assert len(spy.batches) == 6
    assert text_of(mixed[0]) == "zq"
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
    monkeypatch.delattr(sampling, "_draw")
    for _ in range(2):
        with pytest.raises(UnavailableError):
            await drain(await backend.generate(Generation([1], 4)))
    assert not await backend.is_healthy()


async def test_in_bfloat16_a_repeated_request_gets_the_same_reply(loader):
    backend = load_backend(loader, SMOLLM, dtype="bfloat16")
    generation = Generation(list(range(300, 340)), 24, Sampling(seed=1), alternatives=0)
    first, second = [await drain(await backend.generate(generation)) for _ in range(2)]
    assert (first[0].cached_tokens, second[0].cached_tokens) == (0, 39)
    assert [chunk.tokens for chunk in first] == [chunk.tokens for chunk in second]
