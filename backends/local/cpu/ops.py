"""The kernels behind `Ops`. Their arrays are numpy's, which cost less to make than tensors."""

import numba
import numpy as np
import torch
from torch import Tensor

from backends.local.cpu import attention, rowwise
from backends.local.cpu.linear import CpuLinear
from backends.local.cpu.simd import WIDTH
from backends.local.ops import AttentionOptions, Finish, Plan, Rotation

_NOTHING = np.empty(0, np.float32)


class CpuOps:
    def __init__(self, dtype: torch.dtype) -> None:
        # No kernel takes float16.
        self.dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        self._element = np.uint16 if dtype == torch.bfloat16 else np.float32
        self._threads = _share_threads()

    def array(self, tensor: Tensor) -> np.ndarray:
        is_half = tensor.dtype == torch.bfloat16
        tensor = tensor.detach().contiguous()
        return (tensor.view(torch.uint16) if is_half else tensor.float()).numpy()

    def tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor

    def indices(self, numbers: np.ndarray) -> np.ndarray:
        return numbers

    def tile_width(self, queries: int) -> int:
        return WIDTH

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
        result = np.empty((*queries.shape[:2], value_size), queries.dtype)
        arrays = queries, keys, values, plan.slots, plan.tiles, result, np.zeros(1, np.int64)
        scale, softcap = float(options.scale), float(options.softcap or 0)
        attention.attend(*arrays, *plan.reach(options), scale, softcap, self._threads)
        return result

    def wide(self, tensor: Tensor) -> np.ndarray:
        return self.array(tensor.to(torch.float32, copy=True))

    def linear(self, weight: Tensor, bias: Tensor | None, finish: Finish) -> CpuLinear:
        return CpuLinear(weight.to(self.dtype), bias, finish, self._threads)

    def rms_norm(self, residual: np.ndarray, weight: np.ndarray, epsilon: float) -> np.ndarray:
        return self.layer_norm(residual, weight, _NOTHING, epsilon)

    def layer_norm(
        self, residual: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: float
    ) -> np.ndarray:
        """It changes the residual stream too."""
        result = np.empty(residual.shape, self._element)
        rowwise.normalise(residual, weight, bias, epsilon, result)
        return result

    def rotate(
        self,
        projected: np.ndarray,
        angles: np.ndarray,
        rotation: Rotation,
        cache: tuple[np.ndarray, np.ndarray],
        writes: np.ndarray,
    ) -> np.ndarray:
        queries = np.empty((len(projected), rotation.heads, angles.shape[1]), projected.dtype)
        scales = _NOTHING if rotation.scales is None else rotation.scales.ravel()
        rowwise.rotate(projected, angles, scales, rotation.epsilon, queries, *cache, writes)
        return queries


def _share_threads() -> int:
    """Gives numba torch's thread count. They use one OpenMP team, which is costly to resize."""
    count = torch.get_num_threads()
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)
    return int(numba.get_num_threads())
