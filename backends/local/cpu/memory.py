"""Memory that the kernels can stream: aligned, and in huge pages where the system has them."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

CACHE_LINE = 64
_CHUNK_BYTES = 64 * 2**20


def reserve(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Its pages cost nothing until they are first written."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def rows_of(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """They start at a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    spacious = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, spacious, -spacious.ctypes.data % CACHE_LINE)


class Arena:
    """Hands out neighbouring pieces, since one layer's weights are less than a huge page."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = reserve([max(size, _CHUNK_BYTES)], torch.uint8)
        piece, self._rest = self._rest[:size], self._rest[size + -size % CACHE_LINE :]
        return piece.view(dtype).view(shape)
