"""The kernels behind `Ops`. Its arrays are tensors, and a pass never waits for the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from backends.local.cuda import attention, rowwise, tasks
from backends.local.cuda.tasks import Gpu, Tiling
from backends.local.ops import AttentionOptions, Finish, HeadShape, Layers, Plan, Rotation
from backends.local.parity import MismatchError, attention_formula
from backends.local.tiles import Spans, spans_of
from backends.local.transfers import on_device

_GATE_BLOCK, _ROTATE_HEADS = 1024, 8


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
            rows, width = len(product), product.shape[1] // 2
            result = product.new_empty(rows, width)
            rowwise.gate[rows, cdiv(width, _GATE_BLOCK)](product, result, width, _GATE_BLOCK)
            return result
        return functional.gelu(product) if self.finish is Finish.GELU else product


@dataclass(frozen=True)
class CudaOps:
    """A plan's tiles are a list of pairs: a tiling, and its table of tasks."""

    device: torch.device
    dtype: torch.dtype

    def reserve(self, shape: Sequence[int]) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype)

    def reserve_indices(self, count: int) -> Tensor:
        return torch.empty(count, device=self.device, dtype=torch.int64)

    def array(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous()

    def tensor(self, array: Tensor) -> Tensor:
        return array

    def indices(self, numbers: np.ndarray) -> Tensor:
        return on_device(numbers, self.device)

    def tilings(self, shape: HeadShape) -> tuple[Tiling, Tiling]:
        return _tilings(self.device, shape)

    def plan(self, slots: Tensor, spans: Spans, shape: HeadShape, *, is_causal: bool) -> Plan:
        is_wide = tasks.is_wide(spans, shape)
        tables = [
            (tiling, self.indices(tasks.cut_tasks(own, shape, tiling, is_causal=is_causal)))
            for tiling, own in zip(
                self.tilings(shape), (spans[~is_wide], spans[is_wide]), strict=True
            )
            if len(own)
        ]
        return Plan(slots, tables, is_causal)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, plan: Plan, options: AttentionOptions
    ) -> Tensor:
        _check_attention(self, HeadShape.of(queries, keys, values), options.softcap)
        return _attend(queries, keys, values, plan, options)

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
        rowwise.rotate[rows, cdiv(heads + 2 * key_heads, _ROTATE_HEADS)](
            *(projected, angles, rotation.scales, queries, *cache, writes, rotation.epsilon),
            *(heads, key_heads, size // 2, next_power_of_2(size // 2), _ROTATE_HEADS),
            num_warps=2,
        )
        return queries

    def repeatable(self, layers: Layers) -> Layers:
        """A CUDA graph takes in the whole pass."""
        return layers


@cache
def _tilings(device: torch.device, shape: HeadShape) -> tuple[Tiling, Tiling]:
    properties: Any = torch.cuda.get_device_properties(device)
    gpu = Gpu(properties.multi_processor_count, properties.shared_memory_per_block_optin)
    return tasks.tilings(shape, gpu)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, plan: Plan, options: AttentionOptions
) -> Tensor:
    shape = HeadShape.of(queries, keys, values)
    result, size = queries.new_empty(*queries.shape[:2], shape.value_size), tasks.padded_size(shape)
    for tiling, table in plan.tiles:
        cells = min(len(table), tiling.most_parts) * shape.key_heads * tiling.width
        sums, norms = (queries.new_empty(cells, each, dtype=torch.float32) for each in (size, 2))
        attention.attend[(len(table) * shape.key_heads,)](
            *(queries, keys, values, plan.slots, table, result, sums, norms),
            *(*plan.reach(options), float(options.scale), float(options.softcap or 0)),
            *(shape.heads, shape.key_heads, shape.key_size, shape.value_size),
            *(size, tiling.width, tiling.block),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
    return result


@cache
def _check_attention(ops: CudaOps, shape: HeadShape, softcap: float | None) -> None:
    """Compiles both variants of the kernel, and compares them with the formula, split keys too.

    A model's first pass is its check at load, which may be too short to reach them all.
    """
    rows = [1, tasks.MOST_NARROW_QUERIES // shape.group + 1]
    lengths = [2 * tiling.fewest_keys + 3 for tiling in ops.tilings(shape)]
    numbers, spans = np.random.default_rng(0), spans_of(rows, lengths)
    slots = numbers.permutation(sum(lengths))
    queries, keys, values = (
        ops.indices(numbers.standard_normal(size, np.float32)).to(shape.dtype)
        for size in (
            (sum(rows), shape.heads, shape.key_size),
            (len(slots), shape.key_heads, shape.key_size),
            (len(slots), shape.key_heads, shape.value_size),
        )
    )
    plan = ops.plan(ops.indices(slots), spans, shape, is_causal=True)
    options = AttentionOptions(2 * shape.key_size**-0.5, softcap=softcap)
    actual = _attend(queries, keys, values, plan, options).cpu()
    inputs = queries.cpu(), keys.cpu(), values.cpu()
    expected = attention_formula(*inputs, replace(plan, slots=slots), spans, options)
    tolerance = max(1e-4, 8 * torch.finfo(shape.dtype).eps)
    if not (error := (actual - expected).abs().max().item()) <= tolerance:
        raise MismatchError(f"the attention kernel differs from the formula by {error:.2g}")
