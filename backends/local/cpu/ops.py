"""The kernels behind `Ops`. Their arrays are numpy's, which cost less to make than tensors."""

import mmap
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from backends.local.cpu import attention, rowwise
from backends.local.cpu.linear import CpuLinear
from backends.local.cpu.memory import Arena, reserve, rows_of
from backends.local.cpu.simd import WIDTH
from backends.local.cpu.tapes import Launcher, Replayed
from backends.local.ops import AttentionOptions, Finish, HeadShape, Layers, Plan, Rotation
from backends.local.tiles import Spans, cut_tiles

_NOTHING = np.empty(0, np.float32)


class CpuOps:
    def __init__(self, dtype: torch.dtype) -> None:
        # No kernel takes float16.
        self.dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        self._element = np.uint16 if dtype == torch.bfloat16 else np.float32
        self._launcher = Launcher()
        self._weights = Arena()

    def reserve(self, shape: Sequence[int]) -> Tensor:
        # The cast changes nothing, except that the check in float32 then widens the cache too.
        return reserve(shape, self.dtype).to(self.dtype)

    def reserve_indices(self, count: int) -> np.ndarray:
        return np.frombuffer(mmap.mmap(-1, 8 * count, mmap.MAP_PRIVATE), np.int64)

    def array(self, tensor: Tensor) -> np.ndarray:
        is_half = tensor.dtype == torch.bfloat16
        tensor = tensor.detach().contiguous()
        return (tensor.view(torch.uint16) if is_half else tensor.float()).numpy()

    def tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor

    def indices(self, numbers: np.ndarray) -> np.ndarray:
        return numbers

    def plan(self, slots: np.ndarray, spans: Spans, shape: HeadShape, *, is_causal: bool) -> Plan:
        tiles = attention.bundled(cut_tiles(spans, shape.group, WIDTH), slots)
        return Plan(slots, tiles, is_causal)

    def attend(
        self,
        queries: np.ndarray,
        keys: np.ndarray,
        values: np.ndarray,
        plan: Plan,
        options: AttentionOptions,
    ) -> np.ndarray:
        size, value_size = keys.shape[2], values.shape[2]
        if size % 2 or max(size, value_size) > attention.LARGEST_HEAD:
            raise ValueError(f"no kernel takes attention heads of size {size}")
        result = self._launcher.rows((*queries.shape[:2], value_size), queries.dtype)
        arrays = queries, keys, values, plan.slots, plan.tiles, result
        scale, softcap = float(options.scale), float(options.softcap or 0)
        self._launcher.run(attention.attend, *arrays, *plan.reach(options), scale, softcap)
        return result

    def wide(self, tensor: Tensor) -> np.ndarray:
        result = rows_of(tensor.shape, np.float32)
        torch.from_numpy(result).copy_(tensor.detach())
        return result

    def linear(self, weight: Tensor, bias: Tensor | None, finish: Finish) -> CpuLinear:
        return CpuLinear(weight.to(self.dtype), bias, finish, self._launcher, self._weights)

    def rms_norm(self, residual: np.ndarray, weight: np.ndarray, epsilon: float) -> np.ndarray:
        return self.layer_norm(residual, weight, _NOTHING, epsilon)

    def layer_norm(
        self, residual: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: float
    ) -> np.ndarray:
        """It changes the residual stream too."""
        result = self._launcher.rows(residual.shape, self._element)
        self._launcher.run(rowwise.normalise, residual, weight, bias, result, epsilon)
        return result

    def rotate(
        self,
        projected: np.ndarray,
        angles: np.ndarray,
        rotation: Rotation,
        cache: tuple[np.ndarray, np.ndarray],
        writes: np.ndarray,
    ) -> np.ndarray:
        shape = len(projected), rotation.heads, angles.shape[1]
        queries = self._launcher.rows(shape, projected.dtype)
        scales = _NOTHING if rotation.scales is None else rotation.scales.ravel()
        arrays = projected, angles, scales, queries, *cache, writes
        self._launcher.run(rowwise.rotate, *arrays, rotation.epsilon)
        return queries

    def repeatable(self, layers: Layers) -> Layers:
        return Replayed(self._launcher, layers)
