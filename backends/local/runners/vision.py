"""The native runner for prompts with images, on a model whose text may take the flat path."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from backends.local import parity
from backends.local.runners.native import NativeRunner, Resumption, image_inputs
from backends.local.runners.probe import run_in_chunks
from backends.local.sequences import Batch
from backends.local.sequences import Sequence as Scheduled
from backends.vision import Prompt


class VisionRunner(NativeRunner):
    def __init__(
        self, model: PreTrainedModel, capacity: int, resumption: Resumption, attention: str
    ) -> None:
        """`attention` is the model's own, which builds the masks that images need."""
        super().__init__(model, capacity, resumption)
        self.attention = attention

    def forward(self, batch: Batch) -> Tensor:
        with _using(self._model, self.attention):
            return super().forward(batch)


@contextmanager
def _using(model: PreTrainedModel, attention: str) -> Iterator[None]:
    config = model.config.get_text_config()
    before, config._attn_implementation = config._attn_implementation, attention
    try:
        yield
    finally:
        config._attn_implementation = before


def check_vision(runner: VisionRunner, model: PreTrainedModel, samples: Sequence[Prompt]) -> None:
    """Raises unless the samples, chunked and side by side, give the logits of a single pass."""
    sequences, expected = {}, []
    for sample in samples:
        assert sample.images is not None
        ids = torch.tensor([sample.tokens], device=model.device)
        inputs = image_inputs(sample.images, len(sample.tokens), model)
        with _using(model, runner.attention):
            logits = model(input_ids=ids, use_cache=False, **inputs).logits
        expected.append(logits[0, sample.images.length :])
        sequences[Scheduled([], sample.images.length, images=sample.images)] = sample.tokens
    parity.require_close(run_in_chunks(runner, sequences), torch.cat(expected), model.dtype)
