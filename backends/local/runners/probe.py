"""Checks a runner against the stock model."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor
from transformers import PreTrainedModel

from backends.local import parity
from backends.local.prefix_cache import PrefixCache
from backends.local.runners.base import Runner
from backends.local.scheduler import Limits, Scheduler
from backends.local.sequences import Sequence

BuildRunner = Callable[[PreTrainedModel, int], Runner]
"""Takes a model and the number of cache slots."""

LENGTHS = (13, 9)
# The sequences fork after this many tokens, which are also the ones whose logits go unread.
_SHARED = 2
# Before each pass, how many of a sequence's last tokens are still unknown.
_WITHHELD = (4, 1, 0)


class Probe:
    """Two short sequences, and the logits of the model as it was when the probe was made."""

    def __init__(self, model: PreTrainedModel, *, exact: bool) -> None:
        first, second = (parity.probe_tokens(model, length) for length in LENGTHS)
        self._sequences = [first, first[:_SHARED] + second[_SHARED:]]
        self._dtype = torch.float32 if exact else model.dtype
        self._precision = nullcontext if self._dtype == model.dtype else parity.in_float32
        inputs = (torch.tensor([tokens], device=model.device) for tokens in self._sequences)
        with self._precision():
            outputs = [model(input_ids=ids, use_cache=False).logits[0] for ids in inputs]
        self._expected = torch.cat([logits[_SHARED:] for logits in outputs])
        parity.require_no_overflow(self._expected, self._dtype)

    def check(self, build: BuildRunner, model: PreTrainedModel) -> None:
        """Runs the sequences chunked, forked and side by side, and raises if the logits differ."""
        with self._precision():
            sequences = {Sequence([], read_from=_SHARED): tokens for tokens in self._sequences}
            actual = run_in_chunks(build(model, sum(LENGTHS)), sequences)
        parity.require_close(actual, self._expected, self._dtype)


def first_logits(runner: Runner) -> Tensor:
    """The runner's logits after one token, from which their size, dtype and device can be read."""
    cache = PrefixCache(runner.capacity)
    scheduler: Scheduler[Sequence] = Scheduler(cache, Limits(1, 1, 1), runner.can_resume)
    scheduler.add(Sequence([0], read_from=0))
    return runner.forward(scheduler.plan().batch)


def run_in_chunks(runner: Runner, sequences: dict[Sequence, list[int]]) -> Tensor:
    """Feeds two empty sequences their tokens over a few steps, and returns the logits read."""
    limits = Limits(step_tokens=runner.capacity, step_reads=runner.capacity, running=2)
    cache = PrefixCache(runner.capacity)
    scheduler: Scheduler[Sequence] = Scheduler(cache, limits, runner.can_resume)
    rows: dict[Sequence, list[Tensor]] = {sequence: [] for sequence in sequences}
    for sequence in sequences:
        scheduler.add(sequence)
    for withheld in _WITHHELD:
        for sequence, tokens in sequences.items():
            sequence.tokens += tokens[len(sequence.tokens) : len(tokens) - withheld]
        step = scheduler.plan()
        logits = runner.forward(step.batch)
        for sequence, reads in step.members.items():
            rows[sequence].append(logits[reads])
    return torch.cat([part for parts in rows.values() for part in parts])
