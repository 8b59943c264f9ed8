"""The general fast path: transformers' modules on one unpadded batch, over a shared cache."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from backends.local.attention import (
    FLAT_ATTENTION,
    NotFlatError,
    PlannedAttention,
    set_text_attention,
)
from backends.local.heads import watched_head
from backends.local.ops import Array, AttentionOptions, HeadShape, Ops, Planner
from backends.local.runners.layout import LayerShape
from backends.local.runners.rope import long_rope_threshold
from backends.local.runners.slotted import SlottedRunner
from backends.local.sequences import Batch


class FlatRunner(SlottedRunner):
    def __init__(
        self,
        model: PreTrainedModel,
        capacity: int,
        layers: list[LayerShape],
        ops: Ops,
        context_length: int,
    ) -> None:
        set_text_attention(model, FLAT_ATTENTION)
        self._model, self._head = model, watched_head(model)
        self._head_inputs: Sequence[Tensor] = ()
        caches = [layer.allocate(capacity, ops) for layer in layers]
        super().__init__(partial(_run, model, ops, caches), ops, layers, capacity, context_length)

    def forward(self, batch: Batch) -> Tensor:
        logits, *self._head_inputs = self._results(batch)
        return logits

    def exact(self, rows: Tensor, tokens: Tensor) -> Tensor | None:
        return None if self._head is None else self._head.exact(self._head_inputs[0][rows], tokens)


def _run(
    model: PreTrainedModel,
    ops: Ops,
    caches: list[tuple[Tensor, Tensor]],
    columns: Array,
    reads: Array,
    planner: Planner,
) -> list[Tensor]:
    """A `Pass` that gives the logits, and the head's input if it is watched."""
    columns, head = ops.tensor(columns), watched_head(model)
    attend = _CachedAttention(PlannedAttention(ops, planner), columns[2], iter(caches))
    # The wrapper, not the bare decoder: it holds the final softcap and logit scaling.
    logits: Tensor = model(
        input_ids=columns[0:1],
        position_ids=columns[1:2],
        use_cache=False,
        logits_to_keep=ops.tensor(reads),
        attend=attend,
    ).logits[0]
    logits[0, :1] += 0 * attend.last_values.amax()  # NaN if any row is.
    return [logits] if head is None else [logits, head.states]


class _CachedAttention:
    """Serves one forward pass. Layers are told apart by the order in which they call."""

    def __init__(
        self, attend: PlannedAttention, writes: Tensor, layers: Iterator[tuple[Tensor, Tensor]]
    ) -> None:
        self.last_values = torch.empty(0)
        self._attend, self._writes, self._layers = attend, writes, layers

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        keys, values = next(self._layers)
        keys.index_copy_(0, self._writes, key.to(keys.dtype))
        values.index_copy_(0, self._writes, value.to(keys.dtype))
        self.last_values = value
        return self._attend(query, keys, values, options)


def flat_layers(model: PreTrainedModel, context_length: int) -> list[LayerShape]:
    """Switches the model to flat attention and finds out what its layers need cached.

    Refuses the faults that only show on long sequences, where a short comparison can't see them.
    """
    stock_layers = DynamicCache(config=model.config).layers
    for layer in stock_layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise NotFlatError(f"its layers keep state in a {type(layer).__name__}")
    if getattr(model.config.get_text_config(), "attn_temperature_tuning", False):
        raise NotFlatError("it scales attention by a token's place in the batch")
    threshold = long_rope_threshold(model.config)
    if threshold is not None and threshold < context_length:
        raise NotFlatError(f"its position encoding changes past {threshold} tokens")

    shapes: list[LayerShape] = []

    def record(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        shapes.append(LayerShape(*HeadShape.of(query, key, value)[:4], options.window))
        return query.new_zeros(*query.shape[:2], value.shape[2])

    set_text_attention(model, FLAT_ATTENTION)
    model(input_ids=torch.tensor([[0, 1]], device=model.device), use_cache=False, attend=record)
    if not shapes:
        raise NotFlatError("it doesn't use transformers' attention interface")
    # With our attention, transformers builds no mask: a window that only the mask held is lost.
    for shape, layer in zip(shapes, stock_layers, strict=False):
        if shape.window != getattr(layer, "sliding_window", None):
            raise NotFlatError("it limits attention through its mask alone")
    return shapes
