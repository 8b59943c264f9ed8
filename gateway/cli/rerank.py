"""Score a JSON Lines file of queries and documents, with a local model or a running server."""

import argparse
import asyncio
import heapq
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing
from itertools import groupby
from typing import IO, Any

from pydantic_core import to_json
from tqdm import tqdm

from gateway.cli.files import STANDARD_STREAM, Rows, reading, writing
from gateway.cli.settings import (
    add_client_flags,
    add_model_flags,
    add_reranker_flags,
    loaded,
    positive,
    read_settings,
)
from gateway.client import Client
from gateway.rerank import advice
from gateway.tasks import in_order
from schemas.config import DEFAULT_MODELS, Settings
from schemas.errors import LogitgateError, SetupError
from schemas.rerank import MAX_DOCUMENTS, RerankRequest, RerankRow

_AT_ONCE = 16
# Keeps a batch of long documents within a request's limits.
_BATCH_CHARACTERS = 1_000_000
_LOCAL_ONLY = ("device", "dtype", "tokenizer", "as_reranker", "upstream", "backend")
_AS_FLAGS = {
    advice.CUT_DOCUMENT: "Set --document-max-length to cut it",
    advice.SEND_LESS: "Lower --batch-size, or set --document-max-length",
    "`query_max_length`": "--query-max-length",
}

Row = dict[str, Any]
Batch = list[tuple[str, Row]]
Rank = Callable[[dict[str, Any]], Awaitable[Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help=f"a hub id or a folder (default: {DEFAULT_MODELS[1]}), or a server's model")
    add("--url", help="a running server, with or without /v1")
    add_client_flags(parser)
    add("--input-jsonl", default=STANDARD_STREAM, metavar="FILE", help="default: standard input")
    add("--output-jsonl", default=STANDARD_STREAM, metavar="FILE", help="default: standard output")
    add("--top-k", type=positive, metavar="N", help="only the best N rows of each query")
    add("--return-margin", action="store_true", help="add each row's raw logit as `margin`")
    add("--query-max-length", type=positive, metavar="TOKENS", help="cut longer queries")
    add("--document-max-length", type=positive, metavar="TOKENS", help="cut longer documents")
    add("--batch-size", type=positive, default=64, metavar="ROWS", help="rows a request (64)")
    add_reranker_flags(parser)
    add_model_flags(parser)


def run(options: argparse.Namespace) -> None:
    flags = vars(options)
    if options.url and (given := next((name for name in _LOCAL_ONLY if flags[name]), None)):
        raise SetupError(f"--{given.replace('_', '-')} can't go with --url: the server has set it")
    settings = read_settings(flags | {"models": [options.model or DEFAULT_MODELS[1]]})
    with reading(options.input_jsonl, _read_row) as rows, writing(options.output_jsonl) as output:
        run_with = _on_server if options.url else _locally
        asyncio.run(run_with(options, settings, rows, output))


def _read_row(row: Any) -> Row:
    RerankRow.model_validate(row)
    # An earlier run's margin would stand beside this run's score.
    return {name: value for name, value in row.items() if name != "margin"}


async def _on_server(
    options: argparse.Namespace, settings: Settings, rows: Rows[Row], output: IO[bytes]
) -> None:
    fixed = {"model": options.model, "encoder_chunk_size": settings.encoder_chunk_size}
    async with aclosing(Client(options.url, options.api_key_env)) as client:
        await _write(
            lambda body: client.call("POST", "rerank", fixed | body), options, rows, output
        )


async def _locally(
    options: argparse.Namespace, settings: Settings, rows: Rows[Row], output: IO[bytes]
) -> None:
    from gateway.rerank.dialects import rerank
    from gateway.rerank.service import Reranker

    with loaded(settings) as registry:
        name, model = registry.pick(Reranker, next(iter(registry.models)))
        await _write(lambda body: rerank(model, name, RerankRequest(**body)), options, rows, output)


async def _write(
    rank: Rank, options: argparse.Namespace, rows: Rows[Row], output: IO[bytes]
) -> None:
    # By query, in the order first seen: a heap whose first entry is the worst, and the latest.
    best: defaultdict[str, list[tuple[float, int, bytes]]] = defaultdict(list)
    calls = (
        _score(rank, options, batch)
        for batch in _batches(rows, min(options.batch_size, MAX_DOCUMENTS))
    )
    async with aclosing(in_order(calls, _AT_ONCE)) as batches:
        with tqdm(total=rows.count, unit="row") as progress:
            index = 0
            async for scored in batches:
                for row, score, margin in scored:
                    tag = {"id": index if row.get("id") is None else row["id"]}
                    figures = {"score": score} | (
                        {"margin": margin} if options.return_margin else {}
                    )
                    line = to_json(tag | row | tag | figures) + b"\n"
                    if not options.top_k:
                        output.write(line)
                    elif len(heap := best[row["query"]]) < options.top_k:
                        heapq.heappush(heap, (margin, -index, line))
                    else:
                        heapq.heappushpop(heap, (margin, -index, line))
                    index += 1
                progress.update(len(scored))
    for heap in best.values():
        output.writelines(line for _, _, line in sorted(heap, reverse=True))


def _batches(rows: Rows[Row], size: int) -> Iterator[Batch]:
    """Neighbouring rows with the same query and instruction."""
    for _, run in groupby(rows, lambda pair: (pair[1]["query"], pair[1].get("instruction"))):
        batch: Batch = []
        characters = 0
        for place, row in run:
            characters += len(row["document"])
            if batch and (len(batch) == size or characters > _BATCH_CHARACTERS):
                yield batch
                batch, characters = [], len(row["document"])
            batch.append((place, row))
        yield batch


async def _score(
    rank: Rank, options: argparse.Namespace, batch: Batch
) -> list[tuple[Row, float, float]]:
    """Each row, with its score and its margin."""
    place, first = batch[0]
    body = {
        "query": first["query"],
        "instruction": first.get("instruction"),
        "documents": [row["document"] for _, row in batch],
        "return_margin": True,
        "query_max_length": options.query_max_length,
        "document_max_length": options.document_max_length,
    }
    try:
        results = sorted((await rank(body))["results"], key=lambda result: result["index"])
    except LogitgateError as error:
        cause = str(error)
        for fields, flags in _AS_FLAGS.items():
            cause = cause.replace(fields, flags)
        if named := re.search(r"documents\[(\d+)\]", cause):
            place, cause = batch[int(named[1])][0], cause.replace(named[0], "document")
        raise SetupError(f"{place}: {cause}") from error
    if len(results) != len(batch) or any("margin" not in result for result in results):
        raise SetupError(f"{options.url} didn't return a margin for each document")
    return [
        (row, result["relevance_score"], result["margin"])
        for (_, row), result in zip(batch, results, strict=True)
    ]
