"""A pass over the encoders that are built like BERT, on a CPU: their layers become our kernels."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from backends.local.cpu.ops import CpuOps
from backends.local.ops import AttentionOptions, Finish, HeadShape, Linear
from backends.local.tiles import spans_of


@dataclass(frozen=True)
class _Layer:
    query: Linear
    key: Linear
    value: Linear
    merge: Linear
    first_norm: tuple[np.ndarray, np.ndarray, float]
    expand: Linear
    contract: Linear
    second_norm: tuple[np.ndarray, np.ndarray, float]


class FusedLayers(nn.Module):
    """Stands in for the model's `encoder`. Its states are float32."""

    def __init__(self, model: Any, lengths: list[int], *, first_only: bool) -> None:
        """The caller keeps the lengths of each pass's texts in `lengths`.

        With `first_only`, it gives only each text's first state, shaped (texts, 1, hidden).
        """
        super().__init__()
        self._ops = CpuOps(model.get_input_embeddings().weight.dtype)
        self._lengths, self._first_only = lengths, first_only
        heads = model.config.num_attention_heads
        size = model.config.hidden_size // heads
        self._shape = HeadShape(heads, heads, size, size, self._ops.dtype)
        self._options = AttentionOptions(size**-0.5)
        self._layers = list(map(self._fuse, model.base_model.encoder.layer))

    def _fuse(self, layer: Any) -> _Layer:
        ops, attention, merge = self._ops, layer.attention.self, layer.attention.output

        def linear(part: nn.Linear, finish: Finish = Finish.PLAIN) -> Linear:
            return ops.linear(part.weight, part.bias, finish)

        def norm(part: nn.LayerNorm) -> tuple[np.ndarray, np.ndarray, float]:
            return ops.wide(part.weight), ops.wide(part.bias), float(part.eps)

        return _Layer(
            query=linear(attention.query),
            key=linear(attention.key),
            value=linear(attention.value),
            merge=linear(merge.dense, Finish.ADDED),
            first_norm=norm(merge.LayerNorm),
            expand=linear(layer.intermediate.dense, Finish.GELU),
            contract=linear(layer.output.dense, Finish.ADDED),
            second_norm=norm(layer.output.LayerNorm),
        )

    def forward(self, embeddings: Tensor, **_: Any) -> BaseModelOutputWithPastAndCrossAttentions:
        ops, lengths = self._ops, self._lengths
        states, inputs = ops.wide(embeddings[0]), ops.array(embeddings[0].to(ops.dtype))
        slots = np.arange(len(states))
        plan = ops.plan(slots, spans_of(lengths, lengths), self._shape, is_causal=False)
        for layer in self._layers:
            keys, values = self._by_head(layer.key(inputs)), self._by_head(layer.value(inputs))
            if self._first_only and layer is self._layers[-1]:
                firsts = [0, *accumulate(lengths[:-1])]
                states, inputs = states[firsts], inputs[firsts]
                spans = spans_of([1] * len(lengths), lengths)
                plan = ops.plan(slots, spans, self._shape, is_causal=False)
            mixed = ops.attend(
                self._by_head(layer.query(inputs)), keys, values, plan, self._options
            )
            layer.merge(mixed.reshape(len(states), -1), states)
            layer.contract(layer.expand(ops.layer_norm(states, *layer.first_norm)), states)
            inputs = ops.layer_norm(states, *layer.second_norm)
        result: Any = ops.tensor(states).unsqueeze(1 if self._first_only else 0)
        return BaseModelOutputWithPastAndCrossAttentions(result)

    def _by_head(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(rows), self._shape.heads, -1)
