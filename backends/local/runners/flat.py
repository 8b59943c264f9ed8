"""The fast path: every sequence in one unpadded pass, over a cache that they all share."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from backends.local import kernels
from backends.local.attention import (
    FLAT_ATTENTION,
    AttentionOptions,
    NotFlatError,
    set_text_attention,
)
from backends.local.attention_plan import AttentionPlan
from backends.local.devices import finite
from backends.local.heads import watched_head
from backends.local.runners.rope import long_rope_threshold
from backends.local.sequences import Batch


@dataclass(frozen=True)
class LayerShape:
    key_heads: int
    key_size: int
    value_size: int
    window: int | None


class FlatRunner:
    def __init__(self, model: PreTrainedModel, capacity: int, layers: list[LayerShape]) -> None:
        set_text_attention(model, FLAT_ATTENTION)
        self.capacity = capacity
        self._model = model
        self._device, self._dtype = model.device, model.dtype
        if self._device.type == "cpu":
            kernels.share_threads()

        def allocate(heads: int, size: int) -> Tensor:
            # The extra slot takes the writes of rows that are cached already, so a slot never
            # changes once it is filled. On a CPU, pages cost memory only when first written.
            return torch.empty(heads, capacity + 1, size, device=self._device, dtype=self._dtype)

        self._cache = [
            (allocate(layer.key_heads, layer.key_size), allocate(layer.key_heads, layer.value_size))
            for layer in layers
        ]

    def can_resume(self, slot: int) -> bool:
        return True

    def forward(self, batch: Batch) -> Tensor:
        tokens: list[int] = []
        positions: list[int] = []
        for span in batch.spans:
            tokens += span.tokens[span.start : len(span.slots)]
            positions += range(span.start, len(span.slots))
        writes = [self.capacity] * batch.size
        for slot in batch.fresh:
            writes[batch.rows[slot]] = slot
        columns = torch.tensor([tokens, positions, writes], device=self._device)
        reads = [batch.rows[slot] for slot in batch.reads]
        attend = _CachedAttention(batch, columns[2], iter(self._cache), self._dtype)
        # The wrapper, not the bare decoder: it holds the final softcap and logit scaling.
        logits: Tensor = self._model(
            input_ids=columns[0:1],
            position_ids=columns[1:2],
            use_cache=False,
            logits_to_keep=torch.tensor(reads or [0], device=self._device),
            attend=attend,
        ).logits
        if len(reads) < batch.size:
            # NaN spreads to the other rows of a block, and one with no logits would hide it.
            finite(attend.last_values.amax())
        return logits[0, : len(reads)]

    def exact(self, rows: list[int], tokens: list[int]) -> Tensor | None:
        head = watched_head(self._model)
        return None if head is None else head.exact(head.states[rows], tokens)


class _CachedAttention:
    """Serves one forward pass. Layers are told apart by the order in which they call."""

    def __init__(
        self,
        batch: Batch,
        writes: Tensor,
        layers: Iterator[tuple[Tensor, Tensor]],
        dtype: torch.dtype,
    ) -> None:
        self._dtype = dtype
        self.last_values = torch.empty(0)
        self._batch = batch
        self._writes = writes
        self._layers = layers
        self._plans: dict[int | None, AttentionPlan] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        keys, values = next(self._layers)
        keys.index_copy_(1, self._writes, key)
        values.index_copy_(1, self._writes, value)
        self.last_values = value
        if (window := options.window) not in self._plans:
            # A model that is only being checked in float32 isn't worth compiling a kernel for.
            has_kernel = (
                query.is_cpu and query.dtype == self._dtype and self._dtype in kernels.DTYPES
            )
            self._plans[window] = AttentionPlan(self._batch, window, query, has_kernel)
        return self._plans[window].attend(query, keys, values, options)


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
        shapes.append(LayerShape(len(key), key.shape[2], value.shape[2], options.window))
        return query.new_zeros(query.shape[1], len(query), value.shape[2])

    set_text_attention(model, FLAT_ATTENTION)
    model(input_ids=torch.tensor([[0, 1]], device=model.device), use_cache=False, attend=record)
    if not shapes:
        raise NotFlatError("it doesn't use transformers' attention interface")
    # With our attention, transformers builds no mask: a window that only the mask held is lost.
    for shape, layer in zip(shapes, stock_layers, strict=False):
        if shape.window != getattr(layer, "sliding_window", None):
            raise NotFlatError("it limits attention through its mask alone")
    return shapes
