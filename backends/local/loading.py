"""From a checkpoint to a running local backend."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel

from backends.base import Pair
from backends.checkpoint import Checkpoint
from backends.local import devices, parity
from backends.local.classifiers import FlatClassifier, StockClassifier, first_position
from backends.local.cross_encoder import Classifier, EncoderEngine, LocalCrossEncoder
from backends.local.engine import LanguageEngine
from backends.local.language import LocalLanguageModel
from backends.local.packing import can_pack, pack_linear_layers
from backends.local.runners.selection import choose_runner
from backends.local.scheduler import Limits
from backends.local.worker import Worker
from backends.sandbox import Sandbox
from backends.vocabulary import Vocabulary
from schemas.config import ModelOptions
from schemas.errors import SetupError

logger = logging.getLogger(__name__)

_STEP_READS = 256
_NATIVE_RUNNING = 16
# Bounds the cache's bookkeeping, for models whose tokens take little or no memory.
_MAX_CACHE_TOKENS = 2**20

Load = Callable[[], PreTrainedModel]


class LocalLoader:
    """Loads each model on the worker of its device."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self._workers: dict[torch.device, Worker] = {}

    def language_model(
        self, checkpoint: Checkpoint, vocabulary: Vocabulary, options: ModelOptions
    ) -> LocalLanguageModel:
        context_length = _context_length(checkpoint.context_length, options)
        worker, load = self._prepare(checkpoint, AutoModelForCausalLM, options)
        engine = worker.call(lambda: _language_engine(load, worker.device, context_length, options))
        if (capacity := engine.runner.capacity) < context_length:
            if options.max_model_len:
                raise SetupError(f"max_model_len is more than the cache's {capacity} tokens")
            logger.warning("The context is limited to the cache's %d tokens", capacity)
        context_length = min(context_length, capacity)
        model = LocalLanguageModel(engine, worker, vocabulary, self.sandbox, context_length)
        model.jumps_forward = options.jump_forward
        return model

    def cross_encoder(self, checkpoint: Checkpoint, options: ModelOptions) -> LocalCrossEncoder:
        worker, load = self._prepare(checkpoint, AutoModelForSequenceClassification, options)
        classify, unusable_positions = worker.call(lambda: _classifier(load))
        context_length = _context_length(checkpoint.context_length - unusable_positions, options)
        engine = EncoderEngine(classify, devices.tuning(worker.device).encoder_tokens)
        return LocalCrossEncoder(engine, worker, context_length)

    def worker(self, device_name: str) -> Worker:
        device = devices.choose_device(device_name)
        if device not in self._workers:
            self._workers[device] = Worker(device)
        return self._workers[device]

    def _prepare(
        self, checkpoint: Checkpoint, auto_class: Any, options: ModelOptions
    ) -> tuple[Worker, Load]:
        worker = self.worker(options.device)
        dtype = devices.choose_dtype(options.dtype, worker.device)
        folder = checkpoint.fetch_weights()
        precision = str(dtype).removeprefix("torch.")
        logger.info("Loading %s on %s in %s", checkpoint.source, worker.device, precision)
        return worker, partial(load_weights, auto_class, folder, worker.device, dtype)


def load_weights(
    auto_class: Any, folder: Path, device: torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    model, report = auto_class.from_pretrained(
        folder, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise SetupError(f"its weights lack {len(missing)} tensors, such as {missing[0]}")
    on_device: PreTrainedModel = model.to(device).requires_grad_(False)
    return on_device


def _context_length(supported: int, options: ModelOptions) -> int:
    if (options.max_model_len or 0) > supported:
        raise SetupError(f"max_model_len is more than the {supported} tokens that it supports")
    return options.max_model_len or supported


def _language_engine(
    load: Load, device: torch.device, context_length: int, options: ModelOptions
) -> LanguageEngine:
    model, choice = choose_runner(load, context_length)
    devices.return_freed_memory()
    capacity = options.cache_tokens or min(
        devices.cache_capacity(device, choice.token_bytes, context_length), _MAX_CACHE_TOKENS
    )
    limits = Limits(devices.tuning(device).step_tokens, _STEP_READS, running=_STEP_READS)
    if not choice.shares_slots:
        # Half is left for snapshots. Sequences run in turn, so more would add no throughput.
        limits = replace(limits, running=_NATIVE_RUNNING, total_length=capacity // 2)
    return LanguageEngine(choice.build(model, capacity), limits)


def _classifier(load: Load) -> tuple[Classifier, int]:
    model = load()
    dtype, offset = model.dtype, first_position(model)
    pairs = [Pair(parity.probe_tokens(model, length), None) for length in (9, 4, 12, 6)]
    expected = torch.tensor(StockClassifier(model)(pairs))
    with parity.attempt("Scoring one pair at a time, which is slower"):
        flat = FlatClassifier(model)
        if can_pack(model.device, dtype):
            pack_linear_layers(model)
        # A margin is a logit, so its natural scale is 1 however close the probes' margins lie.
        parity.require_close(torch.tensor(flat(pairs)), expected, dtype, least_spread=1)
        return flat, offset
    return StockClassifier(load()), offset
