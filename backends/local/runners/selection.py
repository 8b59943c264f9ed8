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
from backends.local.device_ops import ops_for
from backends.local.devices import can_fuse
from backends.local.fused_decoder import FusedDecoder, is_like_llama
from backends.local.ops import Ops
from backends.local.packing import can_pack, pack_linear_layers
from backends.local.runners.flat import FlatRunner, flat_layers
from backends.local.runners.fused import FusedRunner
from backends.local.runners.layout import LayerShape
from backends.local.runners.native import NativeRunner, Resumption
from backends.local.runners.probe import LENGTHS, BuildRunner, Probe
from backends.local.weights import reload
from schemas.errors import SetupError


@dataclass(frozen=True)
class RunnerChoice:
    build: BuildRunner
    token_bytes: int
    stock_attention: str
    probe: Probe
    """One that the runner has passed, in the model's own precision unless it is the native one."""


def choose_runner(
    load: Callable[[], PreTrainedModel], context_length: int
) -> tuple[PreTrainedModel, RunnerChoice]:
    """The model, with every speed-up applied that proved right, and the runner for it."""
    model = load()
    rough = Probe(model, exact=False)
    if is_like_llama(model) and can_fuse(model.device, model.dtype):
        with parity.attempt("Leaving its layers unfused, which is slower"):
            return model, _fused(model, context_length, rough)
        del model
        model = reload(load)
    exact = rough
    with parity.attempt("Checking the model in its own precision only"):
        exact = Probe(model, exact=True)
    choice = _flat(model, context_length, exact, rough) or _native(model, exact)
    if not can_pack(model.device, model.dtype):
        return model, choice
    with parity.attempt("Leaving the linear layers unpacked, which is slower"):
        pack_linear_layers(model, spare=_towers(model))
        rough.check(choice.build, model)
        return model, choice
    del model
    return reload(load), choice


def _fused(model: PreTrainedModel, context_length: int, probe: Probe) -> RunnerChoice:
    """Its weights can't be widened, but these few families are tested in float32."""
    ops, stock_attention = ops_for(model.device, model.dtype), _attention(model)
    decoder = FusedDecoder(
        model, flat_layers(model, context_length), ops, max(context_length, *LENGTHS)
    )

    def build(_: PreTrainedModel, capacity: int) -> FusedRunner:
        return FusedRunner(decoder, capacity)

    probe.check(build, model)
    return RunnerChoice(build, _token_bytes(decoder.shapes, ops), stock_attention, probe)


def _token_bytes(layers: list[LayerShape], ops: Ops) -> int:
    elements = sum(layer.key_heads * (layer.key_size + layer.value_size) for layer in layers)
    return elements * ops.dtype.itemsize


def _towers(model: PreTrainedModel) -> list[nn.Module]:
    """The parts that read other media. A probe of text would not notice a fault in them."""
    if model.config.get_text_config() is model.config:
        return []
    decoder = model.get_decoder()
    return [part for part in model.base_model.children() if decoder not in part.modules()]


def _flat(
    model: PreTrainedModel, context_length: int, exact: Probe, rough: Probe
) -> RunnerChoice | None:
    stock_attention = _attention(model)
    with parity.attempt("Using the native runner, which is slower"):
        layers = flat_layers(model, context_length)
        ops = ops_for(model.device, model.dtype)
        length = max(context_length, *LENGTHS)
        build = partial(FlatRunner, layers=layers, ops=ops, context_length=length)
        for probe in (exact, rough):
            probe.check(build, model)
        return RunnerChoice(build, _token_bytes(layers, ops), stock_attention, rough)
    set_text_attention(model, stock_attention)
    return None


def _attention(model: PreTrainedModel) -> str:
    return str(model.config.get_text_config()._attn_implementation)


def _native(model: PreTrainedModel, probe: Probe) -> RunnerChoice:
    def checked(resumption: Resumption) -> RunnerChoice:
        build = partial(NativeRunner, resumption=resumption)
        probe.check(build, model)
        return RunnerChoice(build, _native_token_bytes(model), _attention(model), probe)

    for resumption in (Resumption.CHUNKS, Resumption.TOKENS):
        with parity.attempt(f"It can't go on {resumption.value}", logging.DEBUG):
            return checked(resumption)
    try:
        return checked(Resumption.NEVER)
    except parity.MismatchError:
        raise SetupError("it is not causal: its logits depend on the tokens that follow") from None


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
