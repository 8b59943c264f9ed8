"""Chooses the fastest way to run a model that still gives the stock model's answers."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from backends.local import parity
from backends.local.attention import set_text_attention
from backends.local.packing import can_pack, pack_linear_layers
from backends.local.runners.flat import FlatRunner, flat_layers
from backends.local.runners.native import NativeRunner, Resumption
from backends.local.runners.probe import BuildRunner, Probe
from schemas.errors import SetupError


@dataclass(frozen=True)
class RunnerChoice:
    build: BuildRunner
    token_bytes: int
    shares_slots: bool
    stock_attention: str


def choose_runner(
    load: Callable[[], PreTrainedModel], context_length: int
) -> tuple[PreTrainedModel, RunnerChoice]:
    """The model, with every speed-up applied that proved right, and the runner for it."""
    model = load()
    rough = Probe(model, exact=False)
    exact = rough
    with parity.attempt("Checking the model in its own precision only"):
        exact = Probe(model, exact=True)
    choice = _flat(model, context_length, [exact, rough]) or _native(model, exact)
    if not can_pack(model.device, model.dtype):
        return model, choice
    with parity.attempt("Leaving the linear layers unpacked, which is slower"):
        pack_linear_layers(model, spare=_towers(model))
        rough.check(choice.build, model)
        return model, choice
    del model  # Frees the changed copy before another is loaded.
    return load(), choice


def _towers(model: PreTrainedModel) -> list[nn.Module]:
    """The parts that read other media. A probe of text would not notice a fault in them."""
    if model.config.get_text_config() is model.config:
        return []
    decoder = model.get_decoder()
    return [part for part in model.base_model.children() if decoder not in part.modules()]


def _flat(model: PreTrainedModel, context_length: int, probes: list[Probe]) -> RunnerChoice | None:
    stock_attention = _attention(model)
    with parity.attempt("Using the native runner, which is slower"):
        layers = flat_layers(model, context_length)
        build = partial(FlatRunner, layers=layers)
        for probe in probes:
            probe.check(build, model)
        elements = sum(layer.key_heads * (layer.key_size + layer.value_size) for layer in layers)
        return RunnerChoice(build, elements * model.dtype.itemsize, True, stock_attention)
    set_text_attention(model, stock_attention)
    return None


def _attention(model: PreTrainedModel) -> str:
    return str(model.config.get_text_config()._attn_implementation)


def _native(model: PreTrainedModel, probe: Probe) -> RunnerChoice:
    for resumption in Resumption:
        with parity.attempt(f"It can't go on {resumption.value}", logging.DEBUG):
            build = partial(NativeRunner, resumption=resumption)
            probe.check(build, model)
            return RunnerChoice(build, _native_token_bytes(model), False, _attention(model))
    raise SetupError("it is not causal: its logits depend on the tokens that follow")


def _native_token_bytes(model: PreTrainedModel) -> int:
    """How much the stock cache grows with a token."""
    short, long = (
        model(input_ids=torch.tensor([tokens], device=model.device), use_cache=True)
        for tokens in ([1, 1], [1, 1, 1])
    )
    return _tensor_bytes(long.get("cache")) - _tensor_bytes(short.get("cache"))


def _tensor_bytes(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(map(_tensor_bytes, value))
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(map(_tensor_bytes, members.values()))
