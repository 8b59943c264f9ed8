"""Builds a causal model's engines, with caches that suit the device."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from backends.local import devices, parity
from backends.local.engine import LanguageEngine
from backends.local.heads import Load, with_watched_head
from backends.local.runners.native import Resumption
from backends.local.runners.selection import choose_runner
from backends.local.runners.vision import VisionRunner, check_vision
from backends.local.scheduler import Limits
from backends.vision import Prompt
from schemas.config import ModelOptions

_STEP_READS = 256
_NATIVE_RUNNING = 16
# Bounds the cache's bookkeeping, for models whose tokens take little or no memory.
_MAX_CACHE_TOKENS = 2**20


def language_engines(
    load: Load,
    device: torch.device,
    context_length: int,
    options: ModelOptions,
    image_samples: Sequence[Prompt],
) -> tuple[LanguageEngine, LanguageEngine | None]:
    """One for text, and one for prompts with images if those prove to work."""
    model, choice = choose_runner(partial(with_watched_head, load), context_length)
    devices.return_freed_memory()
    token_bytes = choice.token_bytes * (2 if image_samples else 1)  # Each engine has a cache.
    capacity = options.cache_tokens or min(
        devices.cache_capacity(device, token_bytes, context_length, options.gpu_memory_utilization),
        _MAX_CACHE_TOKENS,
    )
    tuning = devices.tuning(device)
    shared = Limits(
        tuning.step_tokens,
        _STEP_READS,
        running=_STEP_READS,
        tokens_beside_replies=tuning.tokens_beside_replies,
    )
    # Half is left for snapshots. Sequences run in turn, so more would add no throughput.
    native = replace(shared, running=_NATIVE_RUNNING, total_length=capacity // 2)
    limits = shared if choice.shares_slots else native
    cheap_rows = tuning.cheap_rows if choice.shares_slots and options.prompt_lookup else 0
    engine = LanguageEngine(choice.build(model, capacity), limits, cheap_rows)
    if image_samples:
        with parity.attempt("Taking no images"):
            build = partial(
                VisionRunner, model, resumption=Resumption.CHUNKS, attention=choice.stock_attention
            )
            check_vision(
                build(sum(len(each.tokens) for each in image_samples)), model, image_samples
            )
            return engine, LanguageEngine(build(capacity), native)
    return engine, None
