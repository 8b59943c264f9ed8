"""Answer a JSON Lines file of decision requests, with no server."""

import argparse
import asyncio
import sys
from contextlib import aclosing
from typing import IO, TYPE_CHECKING, Any

from pydantic_core import to_json
from tqdm import tqdm

from gateway.cli.files import STANDARD_STREAM, Rows, reading, writing
from gateway.cli.settings import add_decision_flags, add_model_flags, loaded, read_settings
from gateway.tasks import in_order
from schemas.config import DEFAULT_MODELS
from schemas.decisions import DecisionOptions
from schemas.errors import LogitgateError, SetupError
from schemas.openai_decisions import DecisionRequest
from schemas.systemone import SystemOneRequest

if TYPE_CHECKING:
    from gateway.decisions.dialects import Request
    from gateway.registry import Registry

_AT_ONCE = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default=DEFAULT_MODELS[0], help="a hub id or a folder (default: %(default)s)")
    add("--input-jsonl", default=STANDARD_STREAM, metavar="FILE", help="default: standard input")
    add("--output-jsonl", default=STANDARD_STREAM, metavar="FILE", help="default: standard output")
    add_decision_flags(parser)
    add_model_flags(parser)


def run(options: argparse.Namespace) -> None:
    settings = read_settings(vars(options) | {"models": [options.model]})
    with (
        reading(options.input_jsonl, _read_row) as rows,
        writing(options.output_jsonl) as output,
        loaded(settings) as registry,
    ):
        failed = asyncio.run(_answer(registry, rows, output))
    if failed:
        raise SetupError(f"{failed} of {rows.count} requests failed; their rows have `error`")


def _read_row(row: Any) -> tuple[dict[str, Any], Request]:
    fields = row if isinstance(row, dict) else {}
    tag = {"id": fields.pop("id")} if "id" in fields else {}
    request = (DecisionRequest if "input" in fields else SystemOneRequest).model_validate(row)
    return tag, request


async def _answer(
    registry: Registry, rows: Rows[tuple[dict[str, Any], Request]], output: IO[bytes]
) -> int:
    """Returns how many rows failed. One of those mustn't lose hours of others."""
    from gateway.decisions.dialects import answer

    name, decider = registry.pick_decider(DecisionOptions())
    await decider.default_readout()

    async def reply(place: str, tag: dict[str, Any], request: Request) -> dict[str, Any]:
        try:
            return {**tag, **await answer(decider, name, request)}
        except LogitgateError as error:
            tqdm.write(f"{place}: {error}", sys.stderr)
            return {**tag, **error.body()}

    failed = 0
    async with aclosing(in_order((reply(place, *row) for place, row in rows), _AT_ONCE)) as replies:
        with tqdm(total=rows.count, unit="request") as progress:
            async for each in replies:
                failed += "error" in each
                output.write(to_json(each) + b"\n")
                progress.update()
    return failed
