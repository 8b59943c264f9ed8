"""Chooses the fastest way to run an encoder that still gives the stock model's results."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel

from backends.base import Pair
from backends.local import parity
from backends.local.devices import can_fuse, finite
from backends.local.encoders import (
    Encode,
    FlatEncoder,
    PaddedEncoder,
    Pool,
    first_position,
    is_causal,
)
from backends.local.packing import can_pack, is_stock, pack_linear_layers
from backends.local.weights import reload

_LENGTHS = (9, 4, 12, 11, 6)
_LIKE_BERT = ("bert", "electra", "roberta", "xlm_roberta")


def choose_encoder(
    load: Callable[[], PreTrainedModel], pool: Pool | None, positions: int
) -> tuple[Encode, int]:
    """The encoder, and how many of the model's positions a text can use."""
    model = load()
    dtype, usable = model.dtype, positions - first_position(model)
    # A local attention window shows only on a text that is longer.
    window = getattr(model.config, "sliding_window", None) or 0
    lengths = [min(length, usable) for length in (*_LENGTHS, min(2 * window, 512) + 8)]
    pairs = [Pair(parity.probe_tokens(model, length), None) for length in lengths]
    exactly = nullcontext if dtype == torch.float32 else parity.in_float32
    if dtype == torch.float16:
        parity.require_no_overflow(PaddedEncoder(model, pool, alone=True)(pairs), dtype)
    with exactly():
        expected = PaddedEncoder(model, pool, alone=True)(pairs)
    # A margin is a logit, so its natural scale is 1 however close the probes' margins lie.
    least_spread = 1 if expected.shape[1] <= 2 else 1e-6
    packs = can_pack(model.device, dtype)

    def fused(model: PreTrainedModel) -> Encode:
        encode = FlatEncoder(model, pool)
        encode.fuse()
        return encode

    def plain(
        build: type[FlatEncoder | PaddedEncoder], packed: bool, model: PreTrainedModel
    ) -> Encode:
        encode = build(model, pool)
        with exactly():
            parity.require_close(encode(pairs), expected, torch.float32, least_spread)
        if packed:
            pack_linear_layers(model)
        return encode

    def checked(encode: Encode) -> Encode:
        """Fused and packed weights can't be widened, so this is only as strict as the dtype."""
        parity.require_close(encode(pairs), expected, dtype, least_spread)
        return encode

    attempts: list[tuple[Callable[[PreTrainedModel], Encode], str]] = []
    is_like_bert = is_stock(model, _LIKE_BERT) and model.config.hidden_act == "gelu"
    if not is_causal(model):
        if model.device.type == "cpu" and is_like_bert and can_fuse(model.device, dtype):
            attempts.append((fused, "Leaving its layers unfused, which is slower"))
        attempts.append(
            (partial(plain, FlatEncoder, packs), "Padding its batches, which is slower")
        )
    if packs:  # T5's layers read their own weights, which packing takes away.
        attempts.append((partial(plain, PaddedEncoder, True), "Leaving its weights unpacked"))
    alone = "Running one text at a time, which is slower still"
    attempts.append((partial(plain, PaddedEncoder, False), alone))
    for build, consequence in attempts:
        with parity.attempt(consequence, logging.INFO):
            return checked(build(model)), usable
        del model  # The attempt has changed it.
        model = reload(load)
    return PaddedEncoder(model, pool, alone=True), usable


def margins(encode: Encode, pairs: Sequence[Pair]) -> list[float]:
    """With two labels, the difference is the logit of the second, which means relevant."""
    logits = finite(encode(pairs)).float()
    return (logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]).tolist()


def vectors(encode: Encode, texts: Sequence[Pair]) -> list[np.ndarray]:
    return list(finite(encode(texts)).float().cpu().numpy())
