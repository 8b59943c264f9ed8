"""Stream a plain completion of a prompt, with no server."""

import argparse
import asyncio
from contextlib import aclosing

from pydantic import ValidationError

from gateway.cli.settings import add_model_flags, loaded, read_settings
from schemas.completions import CompletionRequest
from schemas.config import Settings
from schemas.errors import SetupError
from schemas.wire import explain

_FLAGS = {
    "max_tokens": ("--max-new-tokens", int),
    "temperature": ("--temperature", float),
    "top_k": ("--top-k", int),
    "top_p": ("--top-p", float),
    "repetition_penalty": ("--repetition-penalty", float),
    "seed": ("--seed", int),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a hub id or a folder")
    parser.add_argument(
        "--prompt", required=True, type=_text, metavar="TEXT", help="the text to continue"
    )
    for field, (flag, kind) in _FLAGS.items():
        parser.add_argument(flag, dest=field, type=kind, metavar="N", help=f"the API's `{field}`")
    add_model_flags(parser)


def _text(argument: str) -> str:
    # Python keeps the undecodable bytes of an argument as lone surrogates.
    if any("\ud800" <= character <= "\udfff" for character in argument):
        raise argparse.ArgumentTypeError("is not valid text in this terminal's encoding")
    return argument


def run(options: argparse.Namespace) -> None:
    flags = vars(options)
    settings = read_settings({**flags, "models": [options.model], "served_model_name": ["model"]})
    try:
        request = CompletionRequest.model_validate(
            {field: flags[field] for field in (*_FLAGS, "prompt")}
        )
    except ValidationError as error:
        field, reason = explain(error.errors())
        raise SetupError(f"{_FLAGS[field][0] if field in _FLAGS else field}: {reason}") from error
    asyncio.run(_print_completion(settings, request))


async def _print_completion(settings: Settings, request: CompletionRequest) -> None:
    from gateway.chat.model import LanguageModel
    from gateway.chat.service import complete

    with loaded(settings) as registry:
        _, model = registry.pick(LanguageModel, "model")
        async with aclosing((await complete(model, request)).stream()) as deltas:
            async for delta in deltas:
                print(delta.text, end="", flush=True)
    print()
