"""Time the chat, choice, JSON, decide and rerank workloads on any OpenAI-compatible server."""

import argparse
import asyncio
import time
from contextlib import aclosing
from statistics import fmean, median

from gateway.bench.client import Target
from gateway.bench.workloads import (
    CHAT_SAMPLING,
    CHAT_TOKENS,
    WORKLOADS,
    letter_chats,
    story_messages,
)
from gateway.cli.settings import add_client_flags, positive
from schemas.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", required=True, help="the server, with or without /v1")
    add("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    add("--model", help="the language model (default: the server's first)")
    add("--rerank-model", help="the reranker (default: the server's first)")
    add("--rounds", type=positive, default=3, help="how often to time each workload (default: 3)")
    add_client_flags(parser)
    add("--baseline", metavar="MODEL", help="also time transformers' own generate on this model")
    add("--extraction", type=positive, metavar="N", help="instead, score N JSON extractions")


def run(options: argparse.Namespace) -> None:
    if options.extraction:
        asyncio.run(_score_extraction(options))
        return
    rates, failed = asyncio.run(_time_server(options))
    if options.baseline:
        _compare_with_stock(options.baseline, options.rounds, rates)
    if failed or not rates:
        raise SetupError(f"Failed: {', '.join(failed)}." if failed else "No workload ran.")


def _compare_with_stock(source: str, rounds: int, rates: dict[str, float]) -> None:
    from backends.local.baseline import StockModel

    model = StockModel(source)

    def generate() -> float:
        return CHAT_TOKENS / model.seconds(story_messages(), CHAT_TOKENS, CHAT_SAMPLING)

    def decide() -> float:
        return 1 / fmean(model.seconds(messages, 1, {}) for messages in letter_chats())

    for rate, workloads in ((generate, ("chat1", "chat16")), (decide, ("decide",))):
        if timed := [name for name in workloads if name in rates]:
            stock = [rate() for _ in range(rounds)]
            _print_row(f"stock {rate.__name__}", stock, WORKLOADS[timed[0]].unit)
            for name in timed:
                print(f"{name} is {rates[name] / median(stock):.1f} times stock {rate.__name__}")


async def _score_extraction(options: argparse.Namespace) -> None:
    async with aclosing(Target(options.url, options.api_key_env)) as target:
        if (model := await target.find_model(WORKLOADS["json"], options.model)) is None:
            raise SetupError("The server has no language model.")
        start = time.perf_counter()
        right, total = await target.extraction_accuracy(model, options.extraction)
    seconds = (time.perf_counter() - start) / options.extraction
    print(f"{right} of {total} fields right ({right / total:.1%}), {seconds:.2f} s a reply")


async def _time_server(options: argparse.Namespace) -> tuple[dict[str, float], list[str]]:
    medians, failed = {}, []
    async with aclosing(Target(options.url, options.api_key_env)) as target:
        for name in options.workload:
            workload = WORKLOADS[name]
            wanted = options.rerank_model if workload.route == "rerank" else options.model
            if (model := await target.find_model(workload, wanted)) is None:
                print(f"{name:<15} skipped: the server has no model for it")
                continue
            try:
                rates = [await target.rate(workload, model) for _ in range(options.rounds)]
            except SetupError as error:
                print(f"{name:<15} failed: {error}")
                failed.append(name)
                continue
            _print_row(name, rates, workload.unit)
            medians[name] = median(rates)
    return medians, failed


def _print_row(name: str, rates: list[float], unit: str) -> None:
    spread = f"{min(rates):.1f} to {max(rates):.1f}"
    print(f"{name:<15}{median(rates):9.1f} {unit:<12} ({spread})", flush=True)
