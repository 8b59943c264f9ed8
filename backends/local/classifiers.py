"""Runs a sequence classifier on many pairs: unpadded if it is built like BERT, else one by one."""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from backends.base import Pair
from backends.local.attention import (
    FLAT_ATTENTION,
    AttentionOptions,
    NotFlatError,
    dense_attention,
)

Classifier = Callable[[Sequence[Pair]], list[float]]

# Keeps the memory for scores linear in a pair's length.
_BLOCK_ROWS = 256


def first_position(model: PreTrainedModel) -> int:
    """RoBERTa's family counts positions from just past its padding index."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


def _inputs(pairs: Sequence[Pair], device: torch.device) -> dict[str, Tensor]:
    rows = {"input_ids": list(chain.from_iterable(pair.ids for pair in pairs))}
    if type_ids := list(chain.from_iterable(pair.type_ids or () for pair in pairs)):
        rows["token_type_ids"] = type_ids
    return {name: torch.tensor([row], device=device) for name, row in rows.items()}


def _margins(logits: Tensor) -> list[float]:
    """With two labels, the difference is the logit of the second, which means relevant."""
    logits = logits.float()
    if not logits.isfinite().all():
        raise FloatingPointError("the margins are not finite")
    return (logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]).tolist()


class StockClassifier:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    def __call__(self, pairs: Sequence[Pair]) -> list[float]:
        logits = [self._model(**_inputs([pair], self._model.device)).logits for pair in pairs]
        return _margins(torch.cat(logits))


class FlatClassifier:
    """Takes over the model: after this, it only runs flat batches."""

    def __init__(self, model: PreTrainedModel) -> None:
        base: Any = model.base_model
        try:
            last_layer = base.encoder.layer[-1]
            tail = [last_layer.attention.output, last_layer.intermediate, last_layer.output]
        except AttributeError:
            raise NotFlatError("it isn't built like BERT") from None
        self._model = model
        self._device = model.device
        self._first_position = first_position(model)
        self._lengths: list[int] = []
        model.set_attn_implementation(FLAT_ATTENTION)
        # The head reads only each pair's first token, so the others stop after the last
        # attention. That leaves little work, done in float32 so that margins aren't coarse.
        tail[0].register_forward_pre_hook(self._keep_first_tokens)
        head = [module for module in model.children() if module is not base]
        for module in (*tail, *head, getattr(base, "pooler", None)):
            if module is not None:
                module.float()

    def __call__(self, pairs: Sequence[Pair]) -> list[float]:
        self._lengths = [len(pair.ids) for pair in pairs]
        positions = torch.cat([torch.arange(length) for length in self._lengths])
        output = self._model(
            **_inputs(pairs, self._device),
            position_ids=(positions + self._first_position).unsqueeze(0).to(self._device),
            attend=self._attend,
        )
        return _margins(output.logits)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        if options.window is not None:
            raise NotFlatError("it has local attention")
        parts = (tensor.split_with_sizes(self._lengths, 1) for tensor in (query, key, value))
        return torch.cat(
            [
                dense_attention(block, keys, values, None, options)
                for queries, keys, values in zip(*parts, strict=True)
                for block in queries.split(_BLOCK_ROWS, 1)
            ]
        )

    def _keep_first_tokens(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """(1, tokens, hidden) becomes (pairs, 1, hidden): a batch of one-token sequences."""
        starts = [0, *accumulate(self._lengths[:-1])]
        return tuple(states[0, starts].unsqueeze(1).float() for states in inputs)
