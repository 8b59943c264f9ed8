"""Checks the engine on a GPU, and times it beside transformers and the hardware's limits.

python -m benchmarks.gpu [--shape qwen3-0.6b qwen3-8b]

The weights are random, so it needs no network, and it imports no HTTP stack.
"""

import argparse
import asyncio
import gc
import logging
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from transformers import PreTrainedModel

from backends.base import Generation, LanguageBackend, Sampling
from backends.garbage import settled_heap
from backends.local import devices, parity
from backends.local.loading import LocalLoader
from backends.sandbox import Sandbox
from benchmarks.gpu import limits, peer
from benchmarks.gpu.models import SHAPES, config_of, random_model, start_backend
from benchmarks.gpu.workloads import Workload, run_wave, workloads
from schemas.config import ModelOptions
from schemas.errors import LogitgateError

_PARITY_LENGTHS = (5, 40, 700, 3000)
_SECONDS_EACH, _MOST_WAVES = 1.5, 15


async def parity_error(backend: LanguageBackend, stock: PreTrainedModel) -> float:
    """The mean error in the best 20 log-probabilities, over long prefills and batched decoding."""

    async def error(length: int) -> float:
        prompt = parity.probe_tokens(stock, length)
        stream = await backend.generate(Generation(prompt, 8, Sampling(), alternatives=20))
        reply = [token async for chunk in stream for token in chunk.tokens]
        ids = torch.tensor([prompt + [token.id for token in reply[:-1]]], device=stock.device)
        logits = stock(ids, logits_to_keep=len(reply)).logits[0].float().cpu()
        table = torch.tensor([token.alternatives for token in reply], dtype=torch.float64)
        actual, expected = table[..., 1], logits.log_softmax(-1).gather(1, table[..., 0].long())
        parity.require_close(actual, expected, stock.dtype, least_spread=logits.std().item())
        return (actual - expected).abs().mean().item()

    return max(await asyncio.gather(*map(error, _PARITY_LENGTHS)))


def rate(workload: Workload, wave: Callable[[list[list[int]]], object]) -> float:
    """The median over the waves that fit in the time, and at least one."""
    seconds: list[float] = []
    while sum(seconds) < _SECONDS_EACH and len(seconds) < _MOST_WAVES:
        prompts, start = workload.prompts(), time.perf_counter()
        wave(prompts)
        seconds.append(time.perf_counter() - start)
    return workload.count / statistics.median(seconds)


def time_ours(backend: LanguageBackend, workload: Workload) -> tuple[float, list[int]]:
    """Its rate, and the lengths of its replies in a first wave that warms up."""
    with asyncio.Runner() as runner:

        def wave(prompts: list[list[int]]) -> list[int]:
            return runner.run(run_wave(backend, workload, prompts))

        lengths = wave(workload.prompts())
        return rate(workload, wave), lengths


def time_peer(
    stock: PreTrainedModel, mode: str, lengths: dict[str, list[int]], chosen: dict[str, Workload]
) -> dict[str, float]:
    """A workload that it fails has no rate."""
    rates: dict[str, float] = {}
    with peer.continuous_batching(stock, mode) as wave:
        # It may not survive the long context.
        for name in sorted(chosen, key="long".__eq__):
            with parity.attempt(f"transformers ({mode}) failed {name}"):
                warming = lengths[name] if mode == "graphs" else [1] * len(lengths[name])
                wave(chosen[name].prompts(), warming)
                rates[name] = rate(chosen[name], partial(wave, lengths=lengths[name]))
    return rates


def measure(loader: LocalLoader, shape: str, options: argparse.Namespace) -> None:
    device, config = loader.worker(options.device).device, config_of(shape)
    dtype, start = devices.choose_dtype(options.dtype, device), time.perf_counter()
    # Random weights soon repeat themselves, which drafts would turn into an unearned gain.
    settings = ModelOptions(device=options.device, prompt_lookup=False, cache_tokens=100_000)
    backend = start_backend(loader, shape, dtype, settings)
    if device.type == "cuda" and not getattr(backend.engine.runner, "graphs", None):
        sys.exit(f"{shape}: the fast path failed its check at load; the log above says why")
    print(f"\n{shape} in {dtype}, ready in {time.perf_counter() - start:.0f} s")
    stock = random_model(shape, device, dtype)
    print(f"Log-probabilities are within {asyncio.run(parity_error(backend, stock)):.1e} of stock")

    chosen = {
        name: each for name, each in workloads(options.tokens).items() if name in options.workload
    }
    ours, lengths = {}, {}
    with settled_heap():  # As in a server.
        for name, workload in chosen.items():
            ours[name], lengths[name] = time_ours(backend, workload)
    del backend
    theirs = []
    for mode in options.peer:
        _free_memory()
        theirs.append(time_peer(stock, mode, lengths, chosen))
    print(f"{'':22}{'logitgate':>10}", *(f"{mode:>10}" for mode in options.peer), "    ratio")
    for name, workload in chosen.items():
        cells = [f"{each[name]:10,.1f}" if name in each else f"{'failed':>10}" for each in theirs]
        best = max((each[name] for each in theirs if name in each), default=None)
        ratio = f"{ours[name] / best:8.1f}x" if best else ""
        print(f"{name:9}{workload.unit:13}{ours[name]:10,.1f}", *cells, ratio)
    if "chat1" in ours:
        most = limits.bandwidth(device)
        share = ours["chat1"] * limits.step_bytes(config, dtype) / most
        print(f"chat1 is at {share:.0%} of the bandwidth limit, {most / 1e9:,.0f} GB/s")
    if "prefill" in ours:
        most = limits.arithmetic(device, dtype)
        share = ours["prefill"] * limits.prefill_operations(config, 2048) / most
        print(f"prefill is at {share:.0%} of the arithmetic limit, {most / 1e12:,.1f} TFLOP/s")


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def run_tests() -> None:
    """In several processes, since most of their time goes into compiling kernels."""
    processes = min(8, len(os.sched_getaffinity(0)))
    tests = ["tests/cuda", "--ignore=tests/cuda/test_compiling.py", f"-n={processes}"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *tests]
    if subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "2"}).returncode:
        sys.exit("The tests failed, so nothing is timed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, list(workloads(1))
    add("--shape", nargs="+", choices=SHAPES, default=["qwen3-0.6b", "qwen3-8b"])
    add("--workload", nargs="+", choices=names, default=names)
    add("--peer", nargs="*", choices=peer.MODES, default=list(peer.MODES), help="its settings")
    add("--device", default="cuda")
    add("--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"])
    add("--tokens", type=int, default=128, help="in each chat's prompt and reply")
    add("--no-tests", action="store_true", help="only time")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    sys.stdout.reconfigure(line_buffering=True)
    loader = LocalLoader(Sandbox())
    try:
        device = loader.worker(options.device).device
    except LogitgateError as error:
        sys.exit(str(error))
    if device.type == "cuda":
        print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}")
        if not options.no_tests:
            run_tests()
    devices.prepare_thread(device)
    for shape in options.shape:
        measure(loader, shape, options)
        _free_memory()


if __name__ == "__main__":
    main()
