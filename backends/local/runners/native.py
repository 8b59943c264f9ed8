"""The general path: one sequence at a time, each with a stock transformers cache.

Such a cache may hold recurrent state, which can't be rewound. So a sequence resumes only where a
snapshot was kept. Snapshots save work but never decide a result: a missing one is recomputed.
"""

import copy
import inspect
from collections import Counter, OrderedDict
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from backends.base import Images
from backends.local.heads import watched_head
from backends.local.runners.rope import long_rope_threshold
from backends.local.sequences import Batch, Span
from backends.local.transfers import on_device

# Recurrent state costs memory however short its sequence is, so the count is bounded too.
_MAX_SNAPSHOTS = 32


class Resumption(Enum):
    """How a model can go on from its cache, best first."""

    CHUNKS = "in chunks"
    TOKENS = "one token at a time"
    NEVER = "with no cache"


@dataclass(frozen=True)
class _State:
    cache: Any = None
    rope_deltas: Tensor | None = None
    """How far images have shifted the positions. Qwen's vision models keep it on themselves."""


@dataclass(frozen=True)
class _Snapshot:
    state: _State
    length: int
    is_fork: bool
    """Others may start here too, so it is copied rather than taken."""
    is_anchor: bool
    """It lies before a first read: at the end of a prompt, or of a state that questions share."""


class NativeRunner:
    def __init__(self, model: PreTrainedModel, capacity: int, resumption: Resumption) -> None:
        self.capacity = capacity
        self.resumption = resumption
        self._model = model
        self._trims_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._rope_threshold = long_rope_threshold(model.config)
        self._snapshots: OrderedDict[int, _Snapshot] = OrderedDict()  # by last slot, oldest first
        self._head = watched_head(model)
        self._head_inputs: dict[int, Tensor] = {}  # by row of the last pass

    def can_resume(self, slot: int) -> bool:
        return slot in self._snapshots

    def exact(self, rows: Tensor, tokens: Tensor) -> Tensor | None:
        if self._head is None:
            return None
        inputs = torch.stack([states for _, states in sorted(self._head_inputs.items())])
        return self._head.exact(inputs[rows], tokens)

    def forward(self, batch: Batch) -> Tensor:
        self._head_inputs = {}
        for slot in batch.fresh:
            self._snapshots.pop(slot, None)
        awaited = Counter(span.slots[span.start - 1] for span in batch.spans if span.start)
        logits: dict[int, Tensor] = {}
        for span in batch.spans:
            if span.start:
                awaited[span.slots[span.start - 1]] -= 1
            # A prompt's images go through the model together, once its last one is scheduled.
            if span.images is None or len(span.slots) >= span.images.length:
                for part in self._parts(span, batch):
                    logits |= self._run(part, batch, awaited)
                self._refresh_anchors(span)
        self._evict(spare={span.slots[-1] for span in batch.spans})
        rows = [logits[slot] for slot in batch.reads]
        return torch.stack(rows) if rows else torch.empty(0, 1)

    def _parts(self, span: Span, batch: Batch) -> list[Span]:
        """Logits below LongRoPE's threshold come from a pass that stays below it."""
        threshold = self._rope_threshold or len(span.slots)
        below = span.slots[:threshold]
        if len(span.slots) <= threshold or batch.reads.keys().isdisjoint(below[span.start :]):
            return [span]
        return [replace(span, slots=below), replace(span, start=threshold)]

    def _run(self, span: Span, batch: Batch, awaited: Counter[int]) -> dict[int, Tensor]:
        slots, end = span.slots, len(span.slots)
        reads = [position for position in range(span.start, end) if slots[position] in batch.reads]
        # A cache from below LongRoPE's threshold is useless above it.
        threshold = self._rope_threshold
        shortest = threshold + 1 if threshold is not None and end > threshold else 1
        shortest = max(shortest, span.images.length if span.images else 0)
        done, state = self._resume(span, shortest, awaited)

        # Stop where a later span starts, and before the first read: a repeat of this prompt, or
        # another of its continuations, resumes there.
        forks = [
            length
            for length in range(max(done + 1, shortest), end)
            if awaited[slots[length - 1]] or reads[:1] == [length]
        ]
        keeps_cache = self.resumption is not Resumption.NEVER
        logits: dict[int, Tensor] = {}
        for stop in [*forks, end] if keeps_cache else [end]:
            while done < stop:
                by_token = done > 0 and self.resumption is Resumption.TOKENS
                upto = done + 1 if by_token else stop
                wanted = [position for position in reads if done <= position < upto]
                rows, state = self._extend(state, span, range(done, upto), wanted)
                logits.update(zip((slots[position] for position in wanted), rows, strict=True))
                if self._head is not None:
                    inputs = self._head.states[_last(wanted, upto, self._head.states)]
                    places = (batch.reads[slots[position]] for position in wanted)
                    self._head_inputs.update(zip(places, inputs, strict=True))
                done = upto
            if keeps_cache:
                kept = state if stop == end else copy.deepcopy(state)
                is_fork, is_anchor = stop < end or not reads, reads[:1] == [stop]
                self._snapshots[slots[stop - 1]] = _Snapshot(kept, stop, is_fork, is_anchor)
                self._snapshots.move_to_end(slots[stop - 1])
        return logits

    def _resume(self, span: Span, shortest: int, awaited: Counter[int]) -> tuple[int, _State]:
        for length in range(span.start, shortest - 1, -1):
            slot = span.slots[length - 1]
            if (snapshot := self._snapshots.get(slot)) is None:
                continue
            # A decode step takes its cache. A new turn that starts here leaves it for others.
            if snapshot.is_fork or awaited[slot] or len(span.slots) - length > 1:
                self._snapshots.move_to_end(slot)
                return length, copy.deepcopy(snapshot.state)
            return length, self._snapshots.pop(slot).state
        return 0, _State()

    def _extend(
        self, state: _State, span: Span, positions: range, wanted: list[int]
    ) -> tuple[Tensor, _State]:
        end, backbone = positions.stop, self._model.base_model
        inputs: dict[str, Any] = {"use_cache": self.resumption is not Resumption.NEVER}
        if state.cache is not None:
            inputs["cache"] = state.cache
        if span.images and positions.start == 0:
            inputs |= image_inputs(span.images, end, self._model)
        if self._trims_logits:
            inputs["logits_to_keep"] = end - wanted[0] if wanted else 1
        ids = on_device([span.tokens[positions.start : end]], self._model.device)
        vars(backbone)["rope_deltas"] = state.rope_deltas
        output = self._model(input_ids=ids, **inputs)
        rows = output.logits[0, _last(wanted, end, ids)]
        return rows, _State(output.get("cache"), vars(backbone)["rope_deltas"])

    def _refresh_anchors(self, span: Span) -> None:
        """One far up the path is needed again when the branches below this one are done."""
        on_path = (
            (snapshot.length, slot)
            for slot, snapshot in self._snapshots.items()
            if snapshot.is_anchor and slot in span.slots[snapshot.length - 1 : snapshot.length]
        )
        for _, slot in sorted(on_path):
            self._snapshots.move_to_end(slot)

    def _evict(self, spare: set[int]) -> None:
        """Drops the oldest snapshots, but not those that running sequences will go on from."""
        idle = [slot for slot in self._snapshots if slot not in spare]
        tokens = sum(self._snapshots[slot].length for slot in idle)
        # The newest two stay in any case: waiting sequences may fork from a state and a question.
        for dropped, slot in enumerate(idle[:-2]):
            if tokens <= self.capacity // 2 and len(idle) - dropped <= _MAX_SNAPSHOTS:
                break
            tokens -= self._snapshots.pop(slot).length


def _last(positions: list[int], end: int, like: Tensor) -> Tensor:
    """The positions as indices from the end, on the tensor's device."""
    return on_device(np.array(positions, np.int64) - end, like.device)


def image_inputs(images: Images, tokens: int, model: PreTrainedModel) -> dict[str, Tensor]:
    """The model's keywords for a pass over the prompt's first `tokens`."""
    inputs = {name: torch.as_tensor(array) for name, array in images.pixels.items()}
    for name, array in images.marks.items():
        inputs[name] = torch.nn.functional.pad(torch.as_tensor(array), (0, tokens - images.length))
    return {
        name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        for name, tensor in inputs.items()
    }
