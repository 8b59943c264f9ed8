"""Builds a causal model's engines in two stages: first its weights, and later its caches."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from transformers import PreTrainedModel

from backends.local import devices, parity
from backends.local.device_ops import drawing_for
from backends.local.engine import LanguageEngine
from backends.local.heads import Load, with_watched_head
from backends.local.runners.native import Resumption
from backends.local.runners.probe import first_logits
from backends.local.runners.selection import choose_runner
from backends.local.runners.slotted import SlottedRunner
from backends.local.runners.vision import VisionRunner, check_vision
from backends.local.scheduler import Limits
from backends.local.sequences import MOST_READS, MOST_RUNNING
from backends.vision import Prompt
from schemas.config import ModelOptions

_NATIVE_RUNNING = 16


class CausalModel:
    """A model that is loaded and checked, and has no cache yet. Use it on its device's thread."""

    def __init__(self, load: Load, context_length: int, image_samples: Sequence[Prompt]) -> None:
        self._weights = 0
        self._model, self._choice = choose_runner(partial(self._load, load), context_length)
        devices.return_freed_memory()
        self.takes_images = False
        if image_samples:
            with parity.attempt("Taking no images"):
                capacity = sum(len(each.tokens) for each in image_samples)
                check_vision(self._vision_runner(capacity), self._model, image_samples)
                self.takes_images = True

    @property
    def token_bytes(self) -> int:
        """What a token takes in all of its caches."""
        return self._choice.token_bytes * (2 if self.takes_images else 1)

    def engines(
        self, capacity: int, options: ModelOptions
    ) -> tuple[LanguageEngine, LanguageEngine | None]:
        """One for text, and one for prompts with images if it takes them."""
        device, runner = self._model.device, self._choice.build(self._model, capacity)
        tuning, is_gpu = devices.tuning(device), device.type == "cuda"
        shared = Limits(
            tuning.step_tokens,
            MOST_READS,
            MOST_RUNNING,
            tokens_beside_replies=tuning.tokens_beside_replies,
        )
        # Half is left for snapshots. Sequences run in turn, so more would add no throughput.
        native = replace(shared, running=_NATIVE_RUNNING, total_length=capacity // 2)
        build = partial(LanguageEngine, draw=drawing_for(device, partial(first_logits, runner)))
        if isinstance(runner, SlottedRunner):
            if is_gpu:
                self._capture_graphs(runner)
            cheap_rows = tuning.cheap_rows if options.prompt_lookup else 0
            seconds = devices.pass_seconds(self._weights) if is_gpu else None
            engine = build(runner, shared, cheap_rows, pass_seconds=seconds)
        else:
            engine = build(runner, native)
        return engine, build(self._vision_runner(capacity), native) if self.takes_images else None

    def _load(self, load: Load) -> PreTrainedModel:
        model = with_watched_head(load)
        self._weights = model.num_parameters()
        return model

    def _vision_runner(self, capacity: int) -> VisionRunner:
        return VisionRunner(self._model, capacity, Resumption.CHUNKS, self._choice.stock_attention)

    def _capture_graphs(self, runner: SlottedRunner) -> None:
        with parity.attempt("Using no CUDA graphs, which is slower"):
            runner.capture_graphs(devices.graph_rows(self._weights))
            self._choice.probe.check(lambda *_: runner, self._model)
            return
        runner.graphs = None
