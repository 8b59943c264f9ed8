"""Three ways to run an encoder on many texts: unpadded (if bidirectional), padded, and alone."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from backends.base import Pair
from backends.local.attention import FLAT_ATTENTION, NotFlatError, PlannedAttention
from backends.local.device_ops import ops_for
from backends.local.packing import leave_checkpoint
from backends.local.pooling import Pooling
from backends.local.tiles import spans_of
from backends.local.transfers import on_device

Encode = Callable[[Sequence[Pair]], Tensor]
"""Returns one row for each text."""
Pool = Callable[[Sequence[Tensor]], Tensor]
"""The same from each text's final states, which are shaped (tokens, hidden)."""

# A text is padded to at most this many times its length.
_MOST_PADDING = 1.25


def first_position(model: PreTrainedModel) -> int:
    """RoBERTa's family counts positions from just past its padding index."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


def similar_lengths(lengths: Sequence[int]) -> Iterator[list[int]]:
    """The indexes, in groups that need little padding."""
    group: list[int] = []
    for at in sorted(range(len(lengths)), key=lengths.__getitem__):
        if group and lengths[at] > lengths[group[0]] * _MOST_PADDING:
            yield group
            group = []
        group.append(at)
    if group:
        yield group


def padded(rows: Sequence[Tensor], filler: int = 0) -> tuple[Tensor, Tensor]:
    """The rows side by side, and the mask of what is real."""
    mask = [torch.ones(len(row), dtype=torch.long, device=row.device) for row in rows]
    pad = nn.utils.rnn.pad_sequence
    return pad(list(rows), batch_first=True, padding_value=filler), pad(mask, batch_first=True)


class PaddedEncoder:
    """The model as it is. With no `pool`, it is a classifier and the result is its logits."""

    def __init__(self, model: PreTrainedModel, pool: Pool | None, *, alone: bool = False) -> None:
        self._model, self._pool, self._alone = model, pool, alone
        self._device = model.device

    def __call__(self, pairs: Sequence[Pair]) -> Tensor:
        lengths = [len(pair.ids) for pair in pairs]
        groups = [[at] for at in range(len(pairs))] if self._alone else similar_lengths(lengths)
        rows: dict[int, Tensor] = {}
        for group in groups:
            rows.update(zip(group, self._run([pairs[at] for at in group]), strict=True))
        return torch.stack([rows[at] for at in range(len(pairs))])

    def _run(self, pairs: Sequence[Pair]) -> Tensor:
        filler = getattr(self._model.config, "pad_token_id", None) or 0
        ids, mask = padded([torch.tensor(pair.ids) for pair in pairs], filler)
        inputs = {"input_ids": ids, "attention_mask": mask}
        if pairs[0].type_ids:
            types = [torch.tensor(pair.type_ids) for pair in pairs]
            inputs["token_type_ids"] = padded(types)[0]
        output = self._model(
            **{name: on_device(each, self._device) for name, each in inputs.items()}
        )
        if self._pool is None:
            logits: Tensor = output.logits
            return logits
        states = zip(output.last_hidden_state, pairs, strict=True)
        return self._pool([own[: len(pair.ids)] for own, pair in states])


class FlatEncoder:
    """Takes over the model: after this, it only runs flat batches."""

    def __init__(self, model: PreTrainedModel, pool: Pool | None) -> None:
        if is_causal(model):
            raise NotFlatError("its attention is causal")
        self._model, self._pool = model, pool
        self._device = model.device
        self._ops = ops_for(model.device, model.dtype)
        self._first_position = first_position(model)
        self._lengths: list[int] = []
        if pool is None and model.config.model_type == "modernbert":
            self._use_modernbert_head(model)
        elif pool is None:
            self._use_bert_head(model)
        model.set_attn_implementation(FLAT_ATTENTION)

    def fuse(self) -> None:
        """For a model that is built like BERT."""
        from backends.local.fused_encoder import FusedLayers

        base: Any = self._model.base_model
        base.encoder = FusedLayers(self._model, self._lengths, first_only=self._pool is None)
        if getattr(base, "pooler", None) is not None:
            base.pooler.float()
        leave_checkpoint(self._model)

    def _use_modernbert_head(self, model: Any) -> None:
        head = nn.Sequential(model.head, model.classifier).float()
        self._model = model.base_model
        self._pool = Pooling([model.config.classifier_pooling], head)

    def _use_bert_head(self, model: Any) -> None:
        base = model.base_model
        try:
            last_layer = base.encoder.layer[-1]
            tail = [last_layer.attention.output, last_layer.intermediate, last_layer.output]
        except AttributeError:
            raise NotFlatError("it isn't built like BERT") from None
        # The head reads only each pair's first token, so the others stop after the last
        # attention. That leaves little work, done in float32 so that margins aren't coarse.
        tail[0].register_forward_pre_hook(self._keep_first_tokens)
        head = [module for module in model.children() if module is not base]
        for module in (*tail, *head, getattr(base, "pooler", None)):
            if module is not None:
                module.float()

    def __call__(self, pairs: Sequence[Pair]) -> Tensor:
        self._lengths[:] = [len(pair.ids) for pair in pairs]
        first = self._first_position
        rows = {
            "input_ids": list(chain.from_iterable(pair.ids for pair in pairs)),
            "position_ids": [at + first for length in self._lengths for at in range(length)],
            "token_type_ids": list(chain.from_iterable(pair.type_ids or () for pair in pairs)),
        }
        inputs = {
            name: on_device(np.array([row]), self._device) for name, row in rows.items() if row
        }
        # Each text sees all of itself, or its window, and no other.
        ops, spans = self._ops, spans_of(self._lengths, self._lengths)
        slots = ops.indices(np.arange(sum(self._lengths)))
        planner = cache(partial(ops.plan, slots, spans, is_causal=False))
        output = self._model(**inputs, attend=PlannedAttention(ops, planner))
        if self._pool is None:
            logits: Tensor = output.logits
            return logits
        return self._pool(output.last_hidden_state[0].split_with_sizes(self._lengths))

    def _keep_first_tokens(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """(1, tokens, hidden) becomes (pairs, 1, hidden): a batch of one-token sequences."""
        starts = on_device([0, *accumulate(self._lengths[:-1])], self._device)
        return tuple(states[0, starts].unsqueeze(1).float() for states in inputs)


def is_causal(model: PreTrainedModel) -> bool:
    """A config that says so overrides the layers, as it does in transformers."""
    if (stated := getattr(model.config, "is_causal", None)) is not None:
        return bool(stated)
    return any(getattr(module, "is_causal", False) for module in model.modules())
