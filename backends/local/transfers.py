"""Moving numbers to and from a device without waiting for the work that is queued on it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor


def on_device(values: Any, device: torch.device) -> Tensor:
    """A tensor of the values. On a CPU, it shares the memory of a numpy array."""
    tensor = torch.from_numpy(np.asarray(values))
    if device.type == "cpu":
        return tensor
    # Only a copy from pinned memory is sure to return at once.
    return tensor.pin_memory().to(device, non_blocking=True)


def fill_placeholders(tokens: Tensor, known: np.ndarray, drawn: Tensor | None) -> None:
    """Replaces each `~n` in `tokens` with `drawn[n]`. `known` is the host's copy of `tokens`."""
    if drawn is not None and len(places := np.flatnonzero(known < 0)):
        targets, sources = on_device([places, ~known[places]], tokens.device)
        tokens[targets] = drawn[sources]


class Readback:
    """Starts to copy tensors of one device to the host."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._copies = {name: each.to("cpu", non_blocking=True) for name, each in tensors.items()}
        device = next(iter(tensors.values())).device
        self._arrival = None if device.type == "cpu" else torch.cuda.Event()
        if self._arrival is not None:
            self._arrival.record(torch.cuda.current_stream(device))

    @cached_property
    def values(self) -> dict[str, list[Any]]:
        """The tensors as lists. It waits for them, but not for work that was queued later."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return {name: copy.tolist() for name, copy in self._copies.items()}
