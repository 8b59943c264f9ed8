"""KaLM's reranker: an encoder reads each document once, and a decoder judges it for a query."""

import hashlib
from array import array
from collections.abc import Sequence
from typing import Any, cast

import torch
from cachetools import LRUCache
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from backends.base import SplitPair
from backends.local.devices import finite
from backends.local.encoders import padded, similar_lengths
from backends.local.packing import can_pack, pack_linear_layers
from backends.local.transfers import on_device

_CACHE_BYTES = 512 * 2**20
# The decoder only makes keys and values of a state, a small part of its work on a token.
_STATES_PER_TOKEN = 4

Key = tuple[str, int, bytes]


class KalmRunner:
    def __init__(self, model: Any, cache_tokens: int | None) -> None:
        """The model's head has two rows, for no and yes. `cache_tokens` counts pooled states."""
        self._device = model.device
        state_bytes = model.config.decoder.hidden_size * model.dtype.itemsize
        encoder = model.get_encoder()
        del encoder.vision_tower, encoder.multi_modal_projector
        if can_pack(self._device, model.dtype):
            pack_linear_layers(model)
        self._model, self._encoder = model, encoder.text_model
        # One more for each document, since a tensor and its key take about as much as a state.
        self.documents: LRUCache[Key, Tensor] = LRUCache(
            cache_tokens or _CACHE_BYTES // state_bytes, lambda states: len(states) + 1
        )

    def __call__(self, pairs: Sequence[SplitPair]) -> list[float]:
        keys = list(map(_key, pairs))
        states = {key: self.documents[key] for key in keys if key in self.documents}
        new = {key: pair for key, pair in zip(keys, pairs, strict=True) if key not in states}
        states.update(zip(new, self._encode([*new.values()]), strict=True))
        margins = [0.0] * len(pairs)
        for group in similar_lengths([len(pair.query) for pair in pairs]):
            judged = self._judge(
                [pairs[at].query for at in group], [states[keys[at]] for at in group]
            )
            for at, margin in zip(group, judged, strict=True):
                margins[at] = margin
        # Only now, when they have proved to be finite.
        for key in new:
            if self.documents.getsizeof(states[key]) <= self.documents.maxsize:
                self.documents[key] = states[key]
        return margins

    def cost(self, pair: SplitPair) -> int:
        """In tokens of a step's budget. A cached document skips the encoder."""
        if _key(pair) in self.documents:
            return len(pair.query) + len(pair.document) // (pair.chunk_size * _STATES_PER_TOKEN)
        return len(pair.query) + len(pair.document)

    def _encode(self, pairs: Sequence[SplitPair]) -> list[Tensor]:
        pooled: dict[int, Tensor] = {}
        for group in similar_lengths([len(pair.document) for pair in pairs]):
            ids, mask = self._padded([pairs[at].document for at in group])
            rows = self._encoder(input_ids=ids, attention_mask=mask).last_hidden_state
            for at, states in zip(group, rows, strict=True):
                pooled[at] = _chunk_means(states[: len(pairs[at].document)], pairs[at].chunk_size)
        return [pooled[at] for at in range(len(pairs))]

    def _judge(self, queries: Sequence[Sequence[int]], documents: Sequence[Tensor]) -> list[float]:
        (ids, mask), (states, states_mask) = self._padded(queries), padded(documents)
        logits = self._model(
            encoder_outputs=BaseModelOutput(last_hidden_state=cast(Any, states)),
            attention_mask=states_mask,
            decoder_input_ids=ids,
            decoder_attention_mask=mask,
            use_cache=False,
        ).logits
        no, yes = finite(logits[range(len(queries)), [len(query) - 1 for query in queries]]).T
        margins: list[float] = (yes - no).tolist()
        return margins

    def _padded(self, texts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        ids, mask = padded([torch.tensor(tokens) for tokens in texts])
        return on_device(ids, self._device), on_device(mask, self._device)


def _key(pair: SplitPair) -> Key:
    return pair.cache_scope, pair.chunk_size, hashlib.sha256(array("q", pair.document)).digest()


def _chunk_means(states: Tensor, size: int) -> Tensor:
    """The last chunk may be shorter, and is the mean of what it has."""
    means = torch.nn.functional.avg_pool1d(states.T.float(), min(size, len(states)), ceil_mode=True)
    return means.T.to(states.dtype).contiguous()
