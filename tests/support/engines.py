"""Tools to watch and steer a local engine without sleeping."""

import asyncio
import threading
from contextlib import asynccontextmanager
from dataclasses import replace

import torch

from backends.base import Generation, Sampling
from backends.local.engine import LanguageEngine
from backends.local.language import LocalLanguageModel
from backends.local.scheduler import Limits
from tests.support.models import byte_vocabulary, load_stock


class SpyRunner:
    """Records each batch. `before_forward` may block or raise."""

    def __init__(self, runner, capacity=None):
        self.inner = runner
        self.capacity = capacity or runner.capacity
        self.can_resume = runner.can_resume
        self.exact = runner.exact
        self.batches = []
        self.before_forward = lambda batch: None

    def forward(self, batch):
        spans = [replace(each, tokens=each.tokens[:], slots=each.slots[:]) for each in batch.spans]
        self.batches.append(replace(batch, spans=spans))
        self.before_forward(batch)
        return self.inner.forward(batch)


def spied(loader, runner, *, capacity=None, step_tokens=512, step_reads=256, running=16, **pace):
    """A backend over the runner with an empty cache, and the spy on it."""
    spy = SpyRunner(runner, capacity)
    engine = LanguageEngine(spy, Limits(step_tokens, step_reads, running), **pace)
    backend = LocalLanguageModel(loader.worker("cpu"), byte_vocabulary(), loader.sandbox, 2**20)
    return backend.start(engine), spy


@asynccontextmanager
async def paused(loader, device="cpu"):
    """Everything submitted in the block reaches the engine before its next step."""
    gate = threading.Event()
    loader.worker(device).post(gate.wait)
    try:
        yield
        await asyncio.sleep(0)
    finally:
        gate.set()


async def drain(stream):
    return [chunk async for chunk in stream]


async def run_together(loader, backend, generations):
    """The chunks of each generation, all of which are submitted at once."""
    streams = [await backend.generate(generation) for generation in generations]
    async with paused(loader, backend.worker.device.type):
        tasks = [asyncio.create_task(drain(stream)) for stream in streams]
    return await asyncio.gather(*tasks)


def poison(runner, token, monkeypatch):
    """Makes the token's embedding infinite, until the test ends."""
    if hasattr(runner, "decoder"):
        monkeypatch.setattr(
            runner.decoder, "_embeddings", table := runner.decoder._embeddings.copy()
        )
    else:
        weight = runner._model.get_input_embeddings().weight
        monkeypatch.setattr(weight, "data", table := weight.clone())
    table[token] = float("inf")


def tokens_of(chunks):
    return [token for chunk in chunks for token in chunk.tokens]


def ids_of(chunks):
    return [token.id for token in tokens_of(chunks)]


async def assert_generates_as_stock(backend, folder):
    stock = load_stock(folder).generate(torch.tensor([[4, 5, 6]]), max_new_tokens=6)
    chunks = await drain(await backend.generate(Generation([4, 5, 6], 6, Sampling(temperature=0))))
    assert ids_of(chunks) == stock[0, 3:].tolist()


def is_idle(loader, engine):
    """Nothing runs or waits, and every slot is free or evictable."""
    cache = engine.scheduler.cache
    return loader.worker("cpu").call(lambda: not engine.busy and cache.available == cache.capacity)
