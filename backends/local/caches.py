"""Shares a device's spare memory among the caches of the language models on it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from backends.checkpoint import loading
from backends.local import devices
from backends.local.engines import CausalModel
from backends.local.language import LocalLanguageModel
from backends.local.worker import Worker
from schemas.config import ModelOptions
from schemas.errors import SetupError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Unstarted:
    """A backend whose model is loaded, and which waits for its cache."""

    source: str
    backend: LocalLanguageModel
    model: CausalModel
    options: ModelOptions


def start_models(worker: Worker, models: Sequence[Unstarted]) -> None:
    """Caches of a stated size come first, and the others get equal parts of what is left."""
    for each in models:
        if each.options.cache_tokens:
            _start(worker, each, each.options.cache_tokens)
    if unsized := [each for each in models if not each.options.cache_tokens]:
        spare = worker.call(partial(devices.spare_bytes, worker.device)) // len(unsized)
        for each in unsized:
            needs = each.model.token_bytes, each.backend.context_length
            share = each.options.gpu_memory_utilization
            _start(worker, each, devices.cache_capacity(worker.device, spare, *needs, share))


def _start(worker: Worker, each: Unstarted, capacity: int) -> None:
    with loading(each.source):
        if capacity < 2:
            raise SetupError(f"its weights leave no room for a cache on {worker.device}")
        if capacity < each.backend.context_length:
            if each.options.max_model_len:
                raise SetupError(f"max_model_len is more than the cache's {capacity} tokens")
            logger.warning("The context is limited to the cache's %d tokens", capacity)
        each.backend.start(*worker.call(partial(each.model.engines, capacity, each.options)))
