"""Times the host's part of a decode step on a GPU, with no GPU.

python -m benchmarks.host

The engine plans, lays out and packs each step as it would for a GPU, and gets random tokens back.
The calls that launch kernels are left out.
"""

import asyncio
import random
import statistics
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from backends.base import Generation, Sampling
from backends.garbage import settled_heap
from backends.local.cuda import records, tasks
from backends.local.engine import LanguageEngine
from backends.local.jobs import Decoding
from backends.local.ops import HeadShape
from backends.local.runners.layout import Layout
from backends.local.sampling import Draw
from backends.local.scheduler import Limits
from backends.local.sequences import MOST_READS, MOST_RUNNING, Batch
from backends.local.worker import Mailbox

_PROMPT, _REPLY, _VOCABULARY = 1000, 600, 151_936
_SHAPE = HeadShape(32, 8, 128, 128, torch.bfloat16)
_TILING, _ = tasks.tilings(_SHAPE, tasks.Gpu(132, 227 * 2**10))


class _NoDevice:
    capacity = 2**20

    def can_resume(self, slot: int) -> bool:
        return True

    def forward(self, batch: Batch) -> Tensor:
        layout = Layout.of(batch, self.capacity, _PROMPT + _REPLY)
        tasks.cut_tasks(layout.spans, _SHAPE, _TILING, is_causal=True)
        return torch.zeros(len(layout.reads), 1)

    def exact(self, rows: Tensor, tokens: Tensor) -> None:
        return None


def _draw(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    records.pack(draws, _VOCABULARY)
    return torch.randint(2000, (len(draws),))


async def _step_seconds(clients: int) -> list[float]:
    """Of the steps in which every client is in mid-reply."""
    limits = Limits(8192, MOST_READS, MOST_RUNNING)
    engine = LanguageEngine(_NoDevice(), limits, 128, draw=_draw, pass_seconds=1.5e-3)
    for seed in range(clients):
        prompt, sampling = random.choices(range(2000), k=_PROMPT), Sampling(seed, top_p=0.95)
        engine.add(Decoding(Generation(prompt, _REPLY, sampling), Mailbox()))
    seconds = []
    while engine.busy:
        start = time.thread_time()
        engine.step()
        seconds.append(time.thread_time() - start)
    return seconds[50:-50]


if __name__ == "__main__":
    with settled_heap():
        for count in (1, 64, 256):
            times = [1000 * each for each in asyncio.run(_step_seconds(count))]
            mean, worst = statistics.mean(times), max(times)
            print(f"{count:3} replies: {mean:.2f} ms a step, and {worst:.1f} ms at worst")
