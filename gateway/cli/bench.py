"""Time chat, constrained output, decisions and reranking on OpenAI-compatible servers."""

import argparse
import asyncio
import re
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, aclosing
from statistics import fmean, median

from gateway.bench import workloads
from gateway.bench.client import Target
from gateway.bench.extraction import FIELD_COUNT
from gateway.bench.report import Results
from gateway.bench.traps import TRAPS
from gateway.bench.workloads import MAIN_WORKLOADS, WORKLOADS
from gateway.cli.files import writing
from gateway.cli.settings import add_client_flags, positive
from schemas.errors import SetupError

# vLLM keeps a core busy for a second after its last request.
_PAUSE_SECONDS = 1.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--url",
        required=True,
        action="append",
        metavar="[NAME=]URL[,RERANK_URL]",
        help="a server; repeat it to compare the first with the others",
    )
    add(
        "--workload",
        nargs="+",
        choices=WORKLOADS,
        default=MAIN_WORKLOADS,
        metavar="NAME",
        help=f"any of {', '.join(WORKLOADS)} (default: the first {len(MAIN_WORKLOADS)})",
    )
    add("--model", help="the language model (default: each server's first)")
    add("--rerank-model", help="the reranker (default: each server's first)")
    add("--rounds", type=positive, default=3, help="how often to time each workload (default: 3)")
    add("--chart", metavar="FILE", help="also draw the results, as a PNG")
    add_client_flags(parser)
    add("--baseline", metavar="MODEL", help="also time transformers' own generate on this model")
    add("--extraction", type=positive, metavar="N", help="instead, score N JSON extractions")
    counts = range(1, FIELD_COUNT + 1)
    add("--fields", type=int, choices=counts, default=FIELD_COUNT, help="of each extraction (5)")
    add("--traps", type=positive, metavar="N", help="instead, score N replies to each hard schema")


def run(options: argparse.Namespace) -> None:
    servers = dict(map(_server, options.url))
    if len(servers) < len(options.url):
        raise SetupError("--url: two servers have one name")
    if options.extraction or options.traps:
        for name, urls in servers.items():
            asyncio.run(_score_accuracy(name, urls[0], options))
        return
    results = Results(list(servers))
    with ExitStack() as files:
        chart = options.chart and files.enter_context(writing(options.chart))
        failed = asyncio.run(_time_servers(servers, results, options))
        if chart:
            results.draw(chart)
    if options.baseline:
        _compare_with_stock(options.baseline, options.rounds, results)
    if failed or not any(results.rates.values()):
        raise SetupError(f"Failed: {', '.join(failed)}." if failed else "No workload ran.")


def _server(text: str) -> tuple[str, list[str]]:
    name, urls = re.split(r"=(?=https?://)", text, maxsplit=1) if "=http" in text else ("", text)
    return name or urls, urls.split(",")


async def _time_servers(
    servers: Mapping[str, Sequence[str]], results: Results, options: argparse.Namespace
) -> list[str]:
    failed = []
    async with AsyncExitStack() as clients:
        targets = {
            url: await clients.enter_async_context(aclosing(Target(url, options.api_key_env)))
            for urls in servers.values()
            for url in urls
        }
        for target in targets.values():  # A wrong URL shouldn't cost a long run.
            await target.call("GET", "models")
        print(results.heading(), flush=True)
        for name in options.workload:
            place = -1 if WORKLOADS[name].route == "rerank" else 0
            own = {server: targets[urls[place]] for server, urls in servers.items()}
            failed += await _time_workload(name, own, results.rates[name], options)
            print(results.row(name), flush=True)
    return failed


async def _time_workload(
    name: str,
    targets: Mapping[str, Target],
    rates: dict[str, list[float]],
    options: argparse.Namespace,
) -> list[str]:
    """The servers take turns in each round, so that the machine's drift hits them alike."""
    workload, failed = WORKLOADS[name], []
    wanted = options.rerank_model if workload.route == "rerank" else options.model
    models = {server: await each.find_model(workload, wanted) for server, each in targets.items()}
    for number in range(options.rounds):
        for server, model in models.items():
            try:
                if model:
                    await asyncio.sleep(_PAUSE_SECONDS if len(models) > 1 else 0)
                    rate = await targets[server].rate(workload, model, warms_up=number == 0)
                    rates.setdefault(server, []).append(rate)
            except SetupError as error:
                print(f"{name} failed: {error}", file=sys.stderr)
                failed.append(f"{name} on {server}")
                models[server] = None
    return failed


def _compare_with_stock(source: str, rounds: int, results: Results) -> None:
    from backends.local.baseline import StockModel

    model, tokens = StockModel(source), workloads.CHAT_TOKENS

    def generate() -> float:
        return tokens / model.seconds(workloads.story_messages(), tokens, workloads.CHAT_SAMPLING)

    def decide() -> float:
        chats = workloads.letter_chats(workloads.decision_state())
        return 1 / fmean(model.seconds(messages, 1, {}) for messages in chats)

    for rate, names in ((generate, ("chat1", "chat16")), (decide, ("decide",))):
        ours = {name: results.medians(name).get(results.servers[0]) for name in names}
        if timed := {name: own for name, own in ours.items() if own}:
            stock = median(rate() for _ in range(rounds))
            print(f"stock {rate.__name__}: {stock:.1f} {WORKLOADS[names[0]].unit}")
            for name, own in timed.items():
                print(f"{name} is {own / stock:.1f} times stock {rate.__name__}")


async def _score_accuracy(name: str, url: str, options: argparse.Namespace) -> None:
    async with aclosing(Target(url, options.api_key_env)) as target:
        if (model := await target.find_model(WORKLOADS["json"], options.model)) is None:
            raise SetupError("The server has no language model.")
        if count := options.traps:
            scores = {trap: await target.right_replies(model, trap, count) for trap in TRAPS}
            each = ", ".join(f"{trap} {right}" for trap, right in scores.items())
            print(f"{name}: {sum(scores.values())} of {count * len(TRAPS)} replies right ({each})")
            return
        start = time.perf_counter()
        right, total = await target.extraction_accuracy(model, options.extraction, options.fields)
    seconds = (time.perf_counter() - start) / options.extraction
    print(f"{right} of {total} fields right ({right / total:.1%}), {seconds:.2f} s a reply")
