"""A pass over the models that are built like Llama: each layer becomes eight kernel calls.

For a small batch, transformers' modules spend more time in Python than in arithmetic.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from backends.local.ops import Array, AttentionOptions, Finish, Linear, Ops, Plan, Rotation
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

    def __init__(self, model: Any, shapes: list[LayerShape], ops: Ops) -> None:
        self.ops, self.shapes = ops, shapes
        self.group: int = model.config.num_attention_heads // shapes[0].key_heads
        self.device: torch.device = model.device
        self._epsilon = float(model.config.rms_norm_eps)
        self._embed, self._rotary = model.get_input_embeddings(), model.model.rotary_emb
        self._layers = [self._fuse(model.model.layers.pop(0), shape) for shape in shapes]
        self._last_norm = ops.wide(model.model.norm.weight)
        self._head: Any = model.get_output_embeddings()
        if hasattr(self._head, "weight"):  # Otherwise it is a few rows in float32.
            self._head = ops.linear(self._head.weight, self._head.bias, Finish.FLOAT32)
            model.set_output_embeddings(None)
        if self.device.type == "cpu":
            leave_checkpoint(model)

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
            rotation=Rotation(self.group * shape.key_heads, scales, self._epsilon),
            attention=AttentionOptions(attention.scaling, shape.window),
            merge=joined(Finish.ADDED, attention.o_proj),
            second_norm=ops.wide(layer.post_attention_layernorm.weight),
            expand=joined(Finish.GATED, mlp.gate_proj, mlp.up_proj),
            contract=joined(Finish.ADDED, mlp.down_proj),
        )

    def logits(
        self, columns: Array, reads: Array, plan: Plan, caches: list[tuple[Array, Array]]
    ) -> Tensor:
        """In float32. It never waits for the device, so a graph can capture it."""
        ops, epsilon = self.ops, self._epsilon
        tokens, positions, _ = ops.tensor(columns)
        states, angles = ops.wide(self._embed(tokens)), ops.array(self._angles(positions))
        for layer, cache in zip(self._layers, caches, strict=True):
            projected = layer.project(ops.rms_norm(states, layer.first_norm, epsilon))
            queries = ops.rotate(projected, angles, layer.rotation, cache, columns[2])
            mixed = ops.attend(queries, *cache, plan, layer.attention).reshape(len(states), -1)
            if layer is self._layers[-1]:  # No later layer needs the rows that aren't read.
                states, mixed = self._rows(states, reads), mixed[reads]
            layer.merge(mixed, states)
            layer.contract(layer.expand(ops.rms_norm(states, layer.second_norm, epsilon)), states)
        states = ops.rms_norm(states, self._last_norm, epsilon)
        is_module = isinstance(self._head, nn.Module)
        return self._head(ops.tensor(states)) if is_module else ops.tensor(self._head(states))

    def _angles(self, positions: Tensor) -> Tensor:
        cosines, sines = self._rotary(torch.empty(0, device=self.device), positions[None])
        half = cosines.shape[-1] // 2  # The second half repeats the first.
        return torch.cat([cosines[0, :, :half], sines[0, :, :half]], 1)

    def _rows(self, states: Array, reads: Array) -> Array:
        """All NaN if any row is. One that isn't read would otherwise spoil the cache unseen."""
        tensor = self.ops.tensor(states)
        return self.ops.array(tensor[self.ops.tensor(reads)] + (tensor * 0).sum())
