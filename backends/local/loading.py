"""From a checkpoint to a running local backend."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTextEncoding,
)

from backends.base import Pair, SplitPair, Verdict
from backends.checkpoint import Checkpoint
from backends.decision_layouts import HEAD_WEIGHTS
from backends.local import devices
from backends.local.batching import BatchBackend, BatchEngine
from backends.local.decision_pipeline import PipelineRunner, read_layout
from backends.local.encoder_selection import choose_encoder, margins, vectors
from backends.local.encoders import Encode
from backends.local.engines import language_engines
from backends.local.heads import Load, headless, with_answers_only, with_trained_head
from backends.local.kalm import KalmRunner
from backends.local.language import LocalLanguageModel
from backends.local.pooling import load_pooling
from backends.local.weights import load_weights
from backends.local.worker import Worker
from backends.sandbox import Sandbox
from backends.vision import Prompt
from backends.vocabulary import Vocabulary
from schemas.config import ModelOptions
from schemas.errors import SetupError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# KaLM's stock attention builds a mask that is square in the length.
_LONGEST_KALM_TEXT = 8192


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
        answers: tuple[int | None, int] | None = None,
    ) -> LocalLanguageModel:
        """A trained head, or the rows for the `answers` no and yes, replace the model's own head.

        The tokens that it scores are then the numbers of those rows.
        """
        stated = checkpoint.stated_length if answers else None
        context_length = _context_length(checkpoint.context_length, options, stated)
        has_head = checkpoint.kind == "decision model"
        # A backbone is saved with its towers, under names that only the whole model knows.
        needs_towers = checkpoint.has_vision and (image_samples or has_head)
        is_remote = checkpoint.trusts_code and checkpoint.remote_class("AutoModelForCausalLM")
        is_causal = is_remote or type(checkpoint.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        is_text = is_causal and not needs_towers
        auto_class = AutoModelForCausalLM if is_text else AutoModelForImageTextToText
        keywords = {"config": headless(checkpoint.config)} if has_head else {}
        worker, load = self._prepare(checkpoint, auto_class, options, **keywords)
        if has_head:
            checkpoint.fetch(HEAD_WEIGHTS)
            load = partial(with_trained_head, load, checkpoint.folder / HEAD_WEIGHTS)
        elif answers:
            load = partial(with_answers_only, load, *answers)
        engine, image_engine = worker.call(
            lambda: language_engines(load, worker.device, context_length, options, image_samples)
        )
        if (capacity := engine.runner.capacity) < context_length:
            if options.max_model_len:
                raise SetupError(f"max_model_len is more than the cache's {capacity} tokens")
            logger.warning("The context is limited to the cache's %d tokens", capacity)
        length = min(context_length, capacity)
        model = LocalLanguageModel(engine, worker, vocabulary, self.sandbox, length, image_engine)
        model.jumps_forward = options.jump_forward
        return model

    def cross_encoder(
        self, checkpoint: Checkpoint, options: ModelOptions
    ) -> BatchBackend[Pair, float]:
        return self._encoder(checkpoint, options, margins)

    def embedder(
        self, checkpoint: Checkpoint, options: ModelOptions
    ) -> BatchBackend[Pair, np.ndarray]:
        # Vectors are stored, and later compared with others that another program may have made.
        if options.dtype == "auto" and checkpoint.config.dtype in (None, torch.float32):
            options = options.model_copy(update={"dtype": "float32"})
        return self._encoder(checkpoint, options, vectors)

    def _encoder(
        self,
        checkpoint: Checkpoint,
        options: ModelOptions,
        read: Callable[[Encode, Sequence[Pair]], list[Result]],
    ) -> BatchBackend[Pair, Result]:
        is_pooled = bool(checkpoint.chain.modules)
        backbone = AutoModelForTextEncoding if checkpoint.is_t5 else AutoModel
        auto_class = backbone if is_pooled else AutoModelForSequenceClassification
        worker, load = self._prepare(checkpoint, auto_class, options)
        pool = worker.call(lambda: load_pooling(checkpoint, worker.device)) if is_pooled else None
        encode, usable = worker.call(lambda: choose_encoder(load, pool, checkpoint.context_length))
        length = _context_length(usable, options, checkpoint.stated_length)
        step_tokens = devices.tuning(worker.device).encoder_tokens
        engine = BatchEngine(partial(read, encode), lambda pair: len(pair.ids), step_tokens)
        return BatchBackend(engine, worker, length)

    def kalm(
        self, checkpoint: Checkpoint, options: ModelOptions, answers: tuple[int, int]
    ) -> BatchBackend[SplitPair, float]:
        if devices.choose_dtype(options.dtype, self.worker(options.device).device) == torch.float16:
            raise SetupError("it overflows in float16; set --dtype to bfloat16 or float32")
        worker, load = self._prepare(checkpoint, AutoModelForSeq2SeqLM, options)
        runner = worker.call(
            lambda: KalmRunner(with_answers_only(load, *answers), options.cache_tokens)
        )
        step_tokens = devices.tuning(worker.device).encoder_tokens
        engine = BatchEngine(
            runner, lambda pair: len(pair.query) + len(pair.document), step_tokens, runner.cost
        )
        length = _context_length(min(checkpoint.context_length, _LONGEST_KALM_TEXT), options)
        return BatchBackend(engine, worker, length)

    def decision_pipeline(
        self, checkpoint: Checkpoint, preparer: Any, options: ModelOptions
    ) -> BatchBackend[Mapping[str, Any], Verdict]:
        """`preparer` is the model's tokenizer, or its processor if it takes images."""
        length = _context_length(checkpoint.context_length, options)
        layout = read_layout(checkpoint)
        worker, load = self._prepare(checkpoint, layout.source, options, config=layout.config)
        runner = worker.call(lambda: PipelineRunner(load(), layout.prompts, preparer, length))
        return BatchBackend(BatchEngine(runner, lambda _: 1, 1), worker, length)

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
        keywords["trusts_code"] = checkpoint.trusts_code and not checkpoint.is_renamed
        return worker, partial(load_weights, auto_class, folder, worker.device, dtype, **keywords)


def _context_length(supported: int, options: ModelOptions, stated: int | None = None) -> int:
    if (options.max_model_len or 0) > supported:
        raise SetupError(f"max_model_len is more than the {supported} tokens that it supports")
    # Past the length that it was trained on, a model runs but its results are poor.
    return options.max_model_len or min(supported, stated or supported)
