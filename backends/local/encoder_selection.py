"""Chooses the fastest way to run an encoder that still gives the stock model's results."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from transformers import PreTrainedModel

from backends.base import Pair
from backends.local import parity
from backends.local.devices import can_fuse, finite
from backends.local.encoders import Encode, FlatEncoder, PaddedEncoder, Pool, first_position
from backends.local.fused_encoder import is_like_bert
from backends.local.packing import can_pack, pack_linear_layers

_LENGTHS = (9, 4, 12, 11, 6)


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
    with exactly():
        expected = PaddedEncoder(model, pool, alone=True)(pairs)
    # A margin is a logit, so its natural scale is 1 however close the probes' margins lie.
    least_spread = 1 if expected.shape[1] <= 2 else 1e-6
    if model.device.type == "cpu" and is_like_bert(model) and can_fuse(model.device, dtype):
        with parity.attempt("Leaving its layers unfused, which is slower", logging.INFO):
            fused = FlatEncoder(model, pool)
            fused.fuse()
            parity.require_close(fused(pairs), expected, dtype, least_spread)
            return fused, usable
        model = load()
    packs = can_pack(model.device, dtype)
    attempts = (
        (FlatEncoder, packs, "Padding its batches, which is slower"),
        # T5's layers read their own weights, which packing takes away.
        *[(PaddedEncoder, True, "Leaving its weights unpacked")] * packs,
        (PaddedEncoder, False, "Running one text at a time, which is slower still"),
    )
    for build, is_packed, consequence in attempts:
        with parity.attempt(consequence, logging.INFO):
            encode: Encode = build(model, pool)
            with exactly():
                parity.require_close(encode(pairs), expected, torch.float32, least_spread)
            # Packed weights can't be widened, so this second check is only as strict as the dtype.
            if is_packed:
                pack_linear_layers(model)
            parity.require_close(encode(pairs), expected, dtype, least_spread)
            return encode, usable
        model = load()  # The attempt has changed it.
    return PaddedEncoder(model, pool, alone=True), usable


def margins(encode: Encode, pairs: Sequence[Pair]) -> list[float]:
    """With two labels, the difference is the logit of the second, which means relevant."""
    logits = finite(encode(pairs)).float()
    return (logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]).tolist()


def vectors(encode: Encode, texts: Sequence[Pair]) -> list[np.ndarray]:
    return list(finite(encode(texts)).float().cpu().numpy())
