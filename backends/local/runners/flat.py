"""The general fast path: transformers' modules on one unpadded batch, over a shared cache."""

from collections.abc import Iterator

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
from backends.local.devices import finite, on_device
from backends.local.heads import watched_head
from backends.local.ops import AttentionOptions, Ops
from backends.local.runners.layout import LayerShape, Layout
from backends.local.runners.rope import long_rope_threshold
from backends.local.sequences import Batch


class FlatRunner:
    def __init__(
        self, model: PreTrainedModel, capacity: int, layers: list[LayerShape], ops: Ops
    ) -> None:
        set_text_attention(model, FLAT_ATTENTION)
        self.capacity = capacity
        self._model, self._ops, self._device = model, ops, model.device
        self._cache = [layer.allocate(capacity, ops) for layer in layers]

    def can_resume(self, slot: int) -> bool:
        return True

    def forward(self, batch: Batch) -> Tensor:
        layout = Layout.of(batch, self.capacity)
        columns = on_device(layout.columns, self._device)
        attend = _CachedAttention(self._ops, layout, columns[2], iter(self._cache))
        # The wrapper, not the bare decoder: it holds the final softcap and logit scaling.
        logits: Tensor = self._model(
            input_ids=columns[0:1],
            position_ids=columns[1:2],
            use_cache=False,
            logits_to_keep=on_device(layout.reads, self._device),
            attend=attend,
        ).logits
        # NaN in a row with no logits would spoil the cache unseen.
        if len(batch.reads) < batch.size:
            finite(attend.last_values.amax())
        return logits[0, : len(batch.reads)]

    def exact(self, rows: list[int], tokens: list[int]) -> Tensor | None:
        head = watched_head(self._model)
        return None if head is None else head.exact(head.states[rows], tokens)


class _CachedAttention:
    """Serves one forward pass. Layers are told apart by the order in which they call."""

    def __init__(
        self, ops: Ops, layout: Layout, writes: Tensor, layers: Iterator[tuple[Tensor, Tensor]]
    ) -> None:
        self.last_values = torch.empty(0)
        self._writes, self._layers = writes, layers
        self._attend = PlannedAttention(ops, layout.slots, layout.spans, is_causal=True)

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
        shapes.append(LayerShape(key.shape[1], key.shape[2], value.shape[2], options.window))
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
