"""From a checkpoint to a running local backend."""

import gc
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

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
from backends.local.caches import Unstarted, start_models
from backends.local.decision_pipeline import PipelineRunner, read_layout
from backends.local.encoder_selection import choose_encoder, margins, vectors
from backends.local.encoders import Encode
from backends.local.engines import CausalModel
from backends.local.heads import Load, headless, with_answers_only, with_trained_head
from backends.local.kalm import KalmRunner
from backends.local.language import LocalLanguageModel
from backends.local.parity import HalfOverflowError
from backends.local.pooling import load_pooling
from backends.local.weights import load_weights
from backends.local.worker import Worker
from backends.sandbox import Sandbox
from backends.vision import Prompt
from backends.vocabulary import Vocabulary
from schemas.config import ModelOptions
from schemas.errors import SetupError

logger = logging.getLogger(__name__)


# KaLM's stock attention builds a mask that is square in the length.
_LONGEST_KALM_TEXT = 8192


class LocalLoader:
    """Loads each model on the worker of its device."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self._workers: dict[torch.device, Worker] = {}
        self._unstarted: dict[Worker, list[Unstarted]] | None = None

    @property
    def has_failed(self) -> bool:
        """Whether an engine has stopped for good, so that only a new process can serve."""
        return any(worker.has_failed for worker in self._workers.values())

    @contextmanager
    def together(self) -> Iterator[None]:
        """Language models loaded in the block get their caches at its end, after all weights."""
        self._unstarted = {}
        try:
            yield
            for worker, models in self._unstarted.items():
                start_models(worker, models)
        finally:
            self._unstarted = None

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
        if has_head:
            checkpoint.fetch(HEAD_WEIGHTS)

        def build(load: Load) -> CausalModel:
            if has_head:
                load = partial(with_trained_head, load, checkpoint.folder / HEAD_WEIGHTS)
            elif answers:
                load = partial(with_answers_only, load, *answers)
            return CausalModel(load, context_length, image_samples)

        worker, model = self._load(checkpoint, auto_class, options, build, **keywords)
        backend = LocalLanguageModel(
            worker, vocabulary, self.sandbox, context_length, takes_images=model.takes_images
        )
        backend.jumps_forward = options.jump_forward
        unstarted = Unstarted(checkpoint.source, backend, model, options)
        if self._unstarted is None:
            start_models(worker, [unstarted])
        else:
            self._unstarted.setdefault(worker, []).append(unstarted)
        return backend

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

    def _encoder[Result](
        self,
        checkpoint: Checkpoint,
        options: ModelOptions,
        read: Callable[[Encode, Sequence[Pair]], list[Result]],
    ) -> BatchBackend[Pair, Result]:
        is_pooled = bool(checkpoint.chain.modules)
        backbone = AutoModelForTextEncoding if checkpoint.is_t5 else AutoModel
        auto_class = backbone if is_pooled else AutoModelForSequenceClassification
        device = self.worker(options.device).device

        def build(load: Load) -> tuple[Encode, int]:
            pool = load_pooling(checkpoint, device) if is_pooled else None
            return choose_encoder(load, pool, checkpoint.context_length)

        worker, (encode, usable) = self._load(checkpoint, auto_class, options, build)
        length = _context_length(usable, options, checkpoint.stated_length)
        step_tokens = devices.tuning(worker.device).encoder_tokens
        engine = BatchEngine(partial(read, encode), lambda pair: len(pair.ids), step_tokens)
        return BatchBackend(engine, worker, length)

    def kalm(
        self, checkpoint: Checkpoint, options: ModelOptions, answers: tuple[int, int]
    ) -> BatchBackend[SplitPair, float]:
        if options.dtype == "float16":
            raise HalfOverflowError

        def build(load: Load) -> KalmRunner:
            return KalmRunner(with_answers_only(load, *answers), options.cache_tokens)

        worker, runner = self._load(checkpoint, AutoModelForSeq2SeqLM, options, build)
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

        def build(load: Load) -> PipelineRunner:
            return PipelineRunner(load(), layout.prompts, preparer, length)

        worker, runner = self._load(checkpoint, layout.source, options, build, config=layout.config)
        return BatchBackend(BatchEngine(runner, lambda _: 1, 1), worker, length)

    def worker(self, device_name: str) -> Worker:
        device = devices.choose_device(device_name)
        if device not in self._workers:
            self._workers[device] = Worker(device)
        return self._workers[device]

    def _load[Result](
        self,
        checkpoint: Checkpoint,
        auto_class: Any,
        options: ModelOptions,
        build: Callable[[Load], Result],
        **keywords: Any,
    ) -> tuple[Worker, Result]:
        """The device's worker, and what `build` makes there from a way to load the weights."""
        worker, folder = self.worker(options.device), checkpoint.fetch_weights()
        keywords["trusts_code"] = checkpoint.trusts_code and not checkpoint.is_renamed

        def built(dtype: torch.dtype) -> Result:
            precision = str(dtype).removeprefix("torch.")
            logger.info("Loading %s on %s in %s", checkpoint.source, worker.device, precision)
            load = partial(load_weights, auto_class, folder, worker.device, dtype, **keywords)
            return worker.call(partial(build, load))

        try:
            family = checkpoint.config.model_type
            return worker, built(devices.choose_dtype(options.dtype, worker.device, family))
        except HalfOverflowError:
            if options.dtype != "auto":
                raise
        logger.warning("It overflows in float16, so it takes float32 and twice the memory")
        gc.collect()  # Frees the first copy.
        return worker, built(torch.float32)


def _context_length(supported: int, options: ModelOptions, stated: int | None = None) -> int:
    if (options.max_model_len or 0) > supported:
        raise SetupError(f"max_model_len is more than the {supported} tokens that it supports")
    # Past the length that it was trained on, a model runs but its results are poor.
    return options.max_model_len or min(supported, stated or supported)
