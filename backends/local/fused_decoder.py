"""A pass over the models that are built like Llama: each layer becomes eight kernel calls.

For a small batch, transformers' modules spend more time in Python than in arithmetic.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from backends.local.ops import (
    Array,
    AttentionOptions,
    Finish,
    Layers,
    Linear,
    Ops,
    Pass,
    Plan,
    Planner,
    Rotation,
)
from backends.local.packing import is_stock, leave_checkpoint
from backends.local.runners.layout import LayerShape

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def is_like_llama(model: PreTrainedModel) -> bool:
    return is_stock(model, _FAMILIES) and model.config.hidden_act == "silu"


@dataclass(frozen=True)
class _Layer:
    first_norm: Array
    project: Linear
    rotation: Rotation
    attention: AttentionOptions
    merge: Linear
    second_norm: Array
    expand: Linear
    contract: Linear


class FusedDecoder:
    """Takes the model's layers, one by one so that no weight is held twice."""

    def __init__(self, model: Any, shapes: list[LayerShape], ops: Ops, positions: int) -> None:
        self.ops, self.shapes, self.positions = ops, shapes, positions
        self.device: torch.device = model.device
        self._epsilon = float(model.config.rms_norm_eps)
        self._rotary = model.model.rotary_emb
        self._layers = [self._fuse(model.model.layers.pop(0), shape) for shape in shapes]
        self._last_norm = ops.wide(model.model.norm.weight)
        self._head: Any = model.get_output_embeddings()
        if hasattr(self._head, "weight"):  # Otherwise it is a few rows in float32.
            self._head = ops.linear(self._head.weight, self._head.bias, Finish.FLOAT32)
            model.set_output_embeddings(None)
        if self.device.type == "cpu":
            leave_checkpoint(model)
        self._embeddings = ops.array(model.get_input_embeddings().weight)

    def _fuse(self, layer: Any, shape: LayerShape) -> _Layer:
        ops, attention, mlp = self.ops, layer.self_attn, layer.mlp

        def joined(finish: Finish, *parts: nn.Linear) -> Linear:
            bias = None if parts[0].bias is None else torch.cat([each.bias for each in parts])
            return ops.linear(torch.cat([each.weight for each in parts]), bias, finish)

        scales = None
        if hasattr(attention, "q_norm"):
            scales = ops.wide(torch.stack([attention.q_norm.weight, attention.k_norm.weight]))
        return _Layer(
            first_norm=ops.wide(layer.input_layernorm.weight),
            project=joined(Finish.PLAIN, attention.q_proj, attention.k_proj, attention.v_proj),
            rotation=Rotation(shape.heads, scales, self._epsilon),
            attention=AttentionOptions(attention.scaling, shape.window),
            merge=joined(Finish.ADDED, attention.o_proj),
            second_norm=ops.wide(layer.post_attention_layernorm.weight),
            expand=joined(Finish.GATED, mlp.gate_proj, mlp.up_proj),
            contract=joined(Finish.ADDED, mlp.down_proj),
        )

    def over(self, caches: list[tuple[Array, Array]]) -> Pass:
        """Its pass over those caches. The one result is the states that `logits` takes."""
        layers = self.ops.repeatable(partial(self._run_layers, caches))
        # No sequence is longer than its cache.
        return partial(self._states, layers, self._angles(min(self.positions, len(caches[0][0]))))

    def logits(self, states: Tensor) -> Tensor:
        """The head's result, in float32."""
        ops, is_module = self.ops, isinstance(self._head, nn.Module)
        return self._head(states) if is_module else ops.tensor(self._head(ops.array(states)))

    def _run_layers(
        self,
        caches: list[tuple[Array, Array]],
        states: Array,
        angles: Array,
        writes: Array,
        plan: Plan,
    ) -> tuple[Array, Array]:
        """It stops at the last attention, past which only the rows that are read matter."""
        ops = self.ops
        for layer, cache in zip(self._layers, caches, strict=True):
            projected = layer.project(ops.rms_norm(states, layer.first_norm, self._epsilon))
            queries = ops.rotate(projected, angles, layer.rotation, cache, writes)
            mixed = ops.attend(queries, *cache, plan, layer.attention).reshape(len(states), -1)
            if layer is not self._layers[-1]:
                self._finish(layer, states, mixed)
        return states, mixed

    def _finish(self, layer: _Layer, states: Array, mixed: Array) -> None:
        layer.merge(mixed, states)
        normalised = self.ops.rms_norm(states, layer.second_norm, self._epsilon)
        layer.contract(layer.expand(normalised), states)

    def _states(
        self, layers: Layers, angles: Array, columns: Array, reads: Array, planner: Planner
    ) -> list[Tensor]:
        ops = self.ops
        tokens, positions, writes = columns
        states = ops.wide(ops.tensor(self._embeddings[tokens]))
        plan = planner(self.shapes[0].head_shape(ops))
        states, mixed = layers(states, angles[positions], writes, plan)
        with np.errstate(invalid="ignore"):
            states = states[reads] + (states * 0).sum()  # All NaN if any row is.
        self._finish(self._layers[-1], states, mixed[reads])
        return [ops.tensor(ops.rms_norm(states, self._last_norm, self._epsilon))]

    def _angles(self, count: int) -> Array:
        """A table by position."""
        positions = torch.arange(count, device=self.device)
        cosines, sines = self._rotary(torch.empty(0, device=self.device), positions[None])
        half = cosines.shape[-1] // 2  # The second half repeats the first.
        return self.ops.array(torch.cat([cosines[0, :, :half], sines[0, :, :half]], 1))
