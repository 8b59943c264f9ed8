"""From a checkpoint to a running local backend."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedModel,
)

from backends.base import Pair, Verdict
from backends.checkpoint import Checkpoint
from backends.decision_layouts import HEAD_WEIGHTS
from backends.local import devices, parity
from backends.local.batching import BatchBackend, BatchEngine
from backends.local.classifiers import Classifier, FlatClassifier, StockClassifier, first_position
from backends.local.decision_pipeline import PipelineRunner, read_layout
from backends.local.engine import LanguageEngine
from backends.local.heads import headless, with_head
from backends.local.language import LocalLanguageModel
from backends.local.packing import can_pack, pack_linear_layers
from backends.local.runners.native import Resumption
from backends.local.runners.selection import choose_runner
from backends.local.runners.vision import VisionRunner, check_vision
from backends.local.scheduler import Limits
from backends.local.worker import Worker
from backends.sandbox import Sandbox
from backends.vision import Prompt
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
        self,
        checkpoint: Checkpoint,
        vocabulary: Vocabulary,
        options: ModelOptions,
        image_samples: Sequence[Prompt] = (),
    ) -> LocalLanguageModel:
        """A trained head takes the place of the model's own, and a token is then a code."""
        context_length = _context_length(checkpoint.context_length, options)
        # A backbone is saved with its towers, under names that only the whole model knows.
        needs_towers = checkpoint.has_vision and (
            image_samples or checkpoint.kind == "decision model"
        )
        is_text = not needs_towers and type(checkpoint.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        auto_class = AutoModelForCausalLM if is_text else AutoModelForImageTextToText
        if checkpoint.kind == "decision model":
            checkpoint.fetch(HEAD_WEIGHTS)
            worker, backbone = self._prepare(
                checkpoint, auto_class, options, **headless(checkpoint)
            )
            load: Load = partial(with_head, backbone, checkpoint.folder / HEAD_WEIGHTS)
        else:
            worker, load = self._prepare(checkpoint, auto_class, options)
        engine, image_engine = worker.call(
            lambda: _language_engines(load, worker.device, context_length, options, image_samples)
        )
        if (capacity := engine.runner.capacity) < context_length:
            if options.max_model_len:
                raise SetupError(f"max_model_len is more than the cache's {capacity} tokens")
            logger.warning("The context is limited to the cache's %d tokens", capacity)
        context_length = min(context_length, capacity)
        model = LocalLanguageModel(
            engine, worker, vocabulary, self.sandbox, context_length, image_engine
        )
        model.jumps_forward = options.jump_forward
        return model

    def cross_encoder(
        self, checkpoint: Checkpoint, options: ModelOptions
    ) -> BatchBackend[Pair, float]:
        worker, load = self._prepare(checkpoint, AutoModelForSequenceClassification, options)
        classify, unusable_positions = worker.call(lambda: _classifier(load))
        context_length = _context_length(checkpoint.context_length - unusable_positions, options)
        step_tokens = devices.tuning(worker.device).encoder_tokens
        engine = BatchEngine(classify, lambda pair: len(pair.ids), step_tokens)
        return BatchBackend(engine, worker, context_length)

    def decision_pipeline(
        self, checkpoint: Checkpoint, preparer: Any, options: ModelOptions
    ) -> BatchBackend[Mapping[str, Any], Verdict]:
        """`preparer` is the model's tokenizer, or its processor if it takes images."""
        context_length = _context_length(checkpoint.context_length, options)
        layout = read_layout(checkpoint)
        worker, load = self._prepare(checkpoint, layout.source, options, config=layout.config)
        runner = worker.call(
            lambda: PipelineRunner(load(), layout.prompts, preparer, context_length)
        )
        return BatchBackend(BatchEngine(runner, lambda _: 1, 1), worker, context_length)

    def worker(self, device_name: str) -> Worker:
        device = devices.choose_device(device_name)
        if device not in self._workers:
            self._workers[device] = Worker(device)
        return self._workers[device]

    def _prepare(
        self, checkpoint: Checkpoint, auto_class: Any, options: ModelOptions, **keywords: Any
    ) -> tuple[Worker, Load]:
        worker = self.worker(options.device)
        dtype = devices.choose_dtype(options.dtype, worker.device)
        folder = checkpoint.fetch_weights()
        precision = str(dtype).removeprefix("torch.")
        logger.info("Loading %s on %s in %s", checkpoint.source, worker.device, precision)
        return worker, partial(load_weights, auto_class, folder, worker.device, dtype, **keywords)


def load_weights(
    auto_class: Any, folder: Path, device: torch.device, dtype: torch.dtype, **keywords: Any
) -> PreTrainedModel:
    model, report = auto_class.from_pretrained(
        folder, dtype=dtype, trust_remote_code=False, output_loading_info=True, **keywords
    )
    # A decision head may come with no bias, which then starts at zero.
    if missing := sorted(set(report["missing_keys"]) - {"proj.bias"}):
        raise SetupError(f"its weights lack {len(missing)} tensors, such as {missing[0]}")
    on_device: PreTrainedModel = model.to(device).requires_grad_(False)
    return on_device


def _context_length(supported: int, options: ModelOptions) -> int:
    if (options.max_model_len or 0) > supported:
        raise SetupError(f"max_model_len is more than the {supported} tokens that it supports")
    return options.max_model_len or supported


def _language_engines(
    load: Load,
    device: torch.device,
    context_length: int,
    options: ModelOptions,
    image_samples: Sequence[Prompt],
) -> tuple[LanguageEngine, LanguageEngine | None]:
    """One for text, and one for prompts with images if those prove to work."""
    model, choice = choose_runner(load, context_length)
    devices.return_freed_memory()
    token_bytes = choice.token_bytes * (2 if image_samples else 1)  # Each engine has a cache.
    capacity = options.cache_tokens or min(
        devices.cache_capacity(device, token_bytes, context_length), _MAX_CACHE_TOKENS
    )
    shared = Limits(devices.tuning(device).step_tokens, _STEP_READS, running=_STEP_READS)
    # Half is left for snapshots. Sequences run in turn, so more would add no throughput.
    native = replace(shared, running=_NATIVE_RUNNING, total_length=capacity // 2)
    engine = LanguageEngine(
        choice.build(model, capacity), shared if choice.shares_slots else native
    )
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
