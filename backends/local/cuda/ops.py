"""The kernels behind `Ops`. Its arrays are tensors, and nothing here waits for the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from triton import next_power_of_2

from backends.local.cuda import kernels
from backends.local.cuda.graphs import DECODE_WIDTH
from backends.local.devices import on_device
from backends.local.ops import AttentionOptions, Finish, Layers, Plan, Rotation, Spans, cut_tiles

_PREFILL_WIDTH = 64
# A decode step with fewer tasks than this would leave much of a GPU idle, so its keys are split.
_ENOUGH_TASKS, _MOST_SPLITS = 256, 16
# A block of keys and one of values, in two stages, must fit 64 KiB of shared memory with room.
_BLOCK_BYTES = 8 * 2**10


@dataclass(frozen=True)
class _Linear:
    weight: Tensor
    bias: Tensor | None
    finish: Finish

    def __call__(self, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is not None:
            residual.addmm_(inputs, self.weight.T)
            return residual if self.bias is None else residual.add_(self.bias)
        if self.finish is Finish.FLOAT32 and inputs.dtype != torch.float32:
            product = torch.mm(inputs, self.weight.T, out_dtype=torch.float32)
            return product if self.bias is None else product + self.bias
        product = functional.linear(inputs, self.weight, self.bias)
        if self.finish is Finish.GATED:
            gate, other = product.chunk(2, 1)
            return functional.silu(gate) * other
        return functional.gelu(product) if self.finish is Finish.GELU else product


@dataclass(frozen=True)
class CudaOps:
    device: torch.device
    dtype: torch.dtype

    def reserve(self, shape: Sequence[int]) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype)

    def array(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous()

    def tensor(self, array: Tensor) -> Tensor:
        return array

    def indices(self, numbers: np.ndarray) -> Tensor:
        return on_device(numbers, self.device)

    def plan(self, slots: np.ndarray, spans: Spans, group: int, *, is_causal: bool) -> Plan:
        longest = group * max(rows for rows, _ in spans)
        width = DECODE_WIDTH if longest < _PREFILL_WIDTH else _PREFILL_WIDTH
        tiles = np.array(cut_tiles(spans, group, width))
        return Plan(self.indices(slots), self.indices(tiles), width, is_causal)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, plan: Plan, options: AttentionOptions
    ) -> Tensor:
        (rows, heads, size), (_, key_heads, value_size) = queries.shape, values.shape
        padded, places = max(16, next_power_of_2(max(size, value_size))), rows * heads
        splits = next_power_of_2(-(-_ENOUGH_TASKS // (len(plan.tiles) * key_heads)))
        splits = min(splits, _MOST_SPLITS) if plan.width == DECODE_WIDTH else 1
        parts = totals = result = queries.new_empty(rows, heads, value_size)
        if splits > 1:
            parts = queries.new_empty(splits, places, value_size, dtype=torch.float32)
            totals = queries.new_empty(splits, places, dtype=torch.float32)
        kernels.attend[len(plan.tiles), key_heads, splits](
            *(queries, keys, values, plan.slots, plan.tiles, parts, totals, places),
            *(*plan.reach(options), options.scale, options.softcap or 0),
            *(heads, key_heads, size, value_size, padded, plan.width),
            block=min(64, max(16, _BLOCK_BYTES // (padded * keys.element_size()))),
            splits=splits,
            num_stages=2,
        )
        if splits > 1:
            kernels.join[(places,)](parts, totals, result, places, value_size, padded, splits)
        return result

    def wide(self, tensor: Tensor) -> Tensor:
        """As in the stock model, so that cuBLAS can add to the stream in place."""
        return tensor

    def linear(self, weight: Tensor, bias: Tensor | None, finish: Finish) -> _Linear:
        return _Linear(weight, bias, finish)

    def rms_norm(self, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(residual, weight.shape, weight, epsilon)

    def rotate(
        self,
        projected: Tensor,
        angles: Tensor,
        rotation: Rotation,
        cache: tuple[Tensor, Tensor],
        writes: Tensor,
    ) -> Tensor:
        rows, heads, (_, key_heads, size) = len(projected), rotation.heads, cache[0].shape
        queries = projected.new_empty(rows, heads, size)
        kernels.rotate[rows, heads + 2 * key_heads](
            *(projected, angles, rotation.scales, queries, *cache, writes, rotation.epsilon),
            *(heads, key_heads, size // 2, next_power_of_2(size // 2)),
            num_warps=1,
        )
        return queries

    def repeatable(self, layers: Layers) -> Layers:
        """A CUDA graph takes in the whole pass."""
        return layers
