"""A pass that fails costs only the request at fault."""

import asyncio

import pytest
import torch

from backends.base import Branch, Generation, Sampling
from backends.local.batching import BatchBackend, BatchEngine
from schemas.errors import BackendError, DeviceMemoryError, UnavailableError
from tests.support.engines import drain, ids_of, is_idle, paused, poison, spied
from tests.support.models import load_backend, save_tiny

POISON = 255


@pytest.fixture(scope="module", params=["llama", "qwen3_5_text"])
def runner(request, loader, tmp_path_factory):
    return load_backend(
        loader, save_tiny(tmp_path_factory.mktemp("m"), request.param)
    ).engine.runner


def prompts(count):
    """They share a start, so they also share attention blocks."""
    return [[1, 2, 3, 10 + at, *range(30, 40)] for at in range(count)]


async def together(loader, backend, prompts):
    async def reply(prompt):
        generation = Generation(prompt, 5, Sampling(seed=prompt[3]))
        return ids_of(await drain(await backend.generate(generation)))

    async with paused(loader):
        tasks = [asyncio.create_task(reply(prompt)) for prompt in prompts]
    return await asyncio.gather(*tasks, return_exceptions=True)


@pytest.mark.parametrize("step_tokens", [512, 28])
@pytest.mark.parametrize("fault", ["exception", "nan"])
async def test_one_bad_request_in_a_batch_fails_alone(
    loader, runner, monkeypatch, fault, step_tokens
):
    expected = await together(loader, spied(loader, runner)[0], prompts(6))
    backend, spy = spied(loader, runner, step_tokens=step_tokens)

    def explode(batch):
        if any(POISON in span.tokens for span in batch.spans):
            raise RuntimeError("It broke.")

    if fault == "exception":
        spy.before_forward = explode
    else:
        poison(runner, POISON, monkeypatch)
    mixed = prompts(6)
    mixed.insert(2, [1, 2, 3, POISON, *range(30, 40)])
    results = await together(loader, backend, mixed)
    assert isinstance(results.pop(2), BackendError)
    assert results == expected
    assert await together(loader, backend, prompts(6)) == expected
    assert is_idle(loader, backend.engine)


async def test_passes_shrink_until_they_fit_the_memory(loader, runner):
    branches = [Branch([*range(1, 60)], [[token, 7] for token in range(20)])]
    fresh = spied(loader, runner)[0]
    expected = await together(loader, fresh, prompts(6)), await fresh.score(branches)
    backend, spy = spied(loader, runner)

    def allow(most):
        def check(batch):
            if batch.size > most:
                raise torch.OutOfMemoryError

        spy.before_forward = check

    allow(12)
    assert await together(loader, backend, prompts(6)) == expected[0]
    (scores,) = await backend.score(branches)
    torch.testing.assert_close(scores.logprobs, expected[1][0].logprobs, atol=1e-4, rtol=0)
    allow(0)
    assert [type(each) for each in await together(loader, backend, prompts(3))] == [
        DeviceMemoryError
    ] * 3
    assert is_idle(loader, backend.engine)


async def test_a_broken_device_stops_the_engine(loader, runner):
    backend, spy = spied(loader, runner)

    def explode(batch):
        raise torch.AcceleratorError("an illegal memory access")

    spy.before_forward = explode
    results = await together(loader, backend, prompts(20))
    assert [type(each) for each in results] == [UnavailableError] * 20
    assert not await backend.is_healthy()


async def test_an_encoders_bad_item_fails_only_its_request(loader):
    def run(items):
        if len(items) > 3:
            raise torch.OutOfMemoryError
        return [1 / item for item in items]

    backend = BatchBackend(BatchEngine(run, lambda _: 1, 16), loader.worker("cpu"), 16)
    async with paused(loader):
        requests = [[1, 2, 4, 5], [1, 0, 2], [8, 10] * 9]
        tasks = [asyncio.create_task(backend.run(items)) for items in requests]
    first, failed, last = await asyncio.gather(*tasks, return_exceptions=True)
    assert (first, type(failed), last) == ([1, 0.5, 0.25, 0.2], BackendError, [0.125, 0.1] * 9)
