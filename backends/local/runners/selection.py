"""Chooses the fastest way to run a model that still gives the stock model's answers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from backends.local import parity
from backends.local.prefix_cache import PrefixCache
from backends.local.runners.base import Runner
from backends.local.runners.flat import FlatRunner, flatten
from backends.local.runners.native import NativeRunner, Resumption
from backends.local.scheduler import Limits, Scheduler, Sequence
from schemas.errors import SetupError

_PROBE_LENGTHS = (13, 7)
_PROBE_SHARED = 2


@dataclass(frozen=True)
class RunnerChoice:
    build: Callable[[int], Runner]
    """Takes the number of cache slots."""
    token_bytes: int
    max_running: int


class Probe:
    """Two short sequences, and the stock model's logits for them."""

    def __init__(self, model: PreTrainedModel, context_length: int) -> None:
        first, second = (
            parity.probe_tokens(model, min(length, context_length)) for length in _PROBE_LENGTHS
        )
        self._sequences = [first, first[:_PROBE_SHARED] + second[_PROBE_SHARED:]]
        self._dtype = model.dtype
        self._expected = torch.cat(
            [
                model(input_ids=torch.tensor([tokens], device=model.device)).logits[0]
                for tokens in self._sequences
            ]
        )

    def check(self, build: Callable[[int], Runner]) -> None:
        """Runs them chunked, forked and side by side, and raises if the logits differ."""
        runner = build(sum(_PROBE_LENGTHS))
        limits = Limits(step_tokens=64, step_reads=64, running=2)
        cache = PrefixCache(runner.capacity)
        scheduler: Scheduler[Sequence] = Scheduler(cache, limits, runner.can_resume)
        sequences = {Sequence([], read_from=0): tokens for tokens in self._sequences}
        rows: dict[Sequence, list[Tensor]] = {sequence: [] for sequence in sequences}
        for sequence in sequences:
            scheduler.add(sequence)
        for withheld in (4, 1, 0):
            for sequence, tokens in sequences.items():
                sequence.tokens += tokens[len(sequence.tokens) : max(1, len(tokens) - withheld)]
            step = scheduler.plan()
            logits = runner.forward(step.batch)
            for sequence, reads in step.members.items():
                rows[sequence].append(logits[reads])
        actual = torch.cat([part for parts in rows.values() for part in parts])
        parity.require_close(actual, self._expected, self._dtype)


def choose_runner(model: PreTrainedModel, context_length: int, probe: Probe) -> RunnerChoice:
    stock_attention = model.config._attn_implementation
    with parity.attempt("Using the native runner, which is slower"):
        layers = flatten(model, context_length)
        build = partial(FlatRunner, model, layers)
        probe.check(build)
        elements = sum(layer.key_heads * (layer.key_size + layer.value_size) for layer in layers)
        return RunnerChoice(build, elements * model.dtype.itemsize, max_running=256)

    model.set_attn_implementation(stock_attention)
    for resumption in Resumption:
        with parity.attempt(f"The native runner can't run this model {resumption.value}"):
            native = partial(NativeRunner, model, resumption)
            probe.check(native)
            # It runs sequences in turn, so more of them would add memory but no throughput.
            return RunnerChoice(native, _native_token_bytes(model), max_running=16)
    raise SetupError("it is not causal: its logits depend on the tokens that follow")


def _native_token_bytes(model: PreTrainedModel) -> int:
    """How much the stock cache grows with a token."""
    short, long = (
        model(input_ids=torch.ones(1, length, dtype=torch.long, device=model.device))
        for length in (2, 3)
    )
    return _tensor_bytes(long.get("cache")) - _tensor_bytes(short.get("cache"))


def _tensor_bytes(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(map(_tensor_bytes, value))
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(map(_tensor_bytes, members.values()))
