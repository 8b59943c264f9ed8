"""Parses the command line. Only the chosen command is imported, so that help comes at once."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from gateway.cli.logs import start_logging
from schemas.errors import LogitgateError

_COMMANDS = {
    "serve": "run the server",
    "generate": "complete a prompt",
    "decide": "answer a file of decision requests",
    "calibrate": "fit a model's probabilities to labelled examples",
    "rerank": "score a file of queries and documents",
    "bench": "compare servers' speed",
    "soak": "test a server with a long run of mixed traffic",
}
# What matters in their output is reported by us, once.
_QUIET_LIBRARIES = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="logitgate", description="Chat, structured output, decisions and reranking."
    )
    parser.add_argument("--version", action="version", version=version("logitgate"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    arguments = sys.argv[1:] if arguments is None else arguments
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary)
        if name in arguments:
            command = import_module(f"gateway.cli.{name}")
            subparser.description = command.__doc__
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    options = parser.parse_args(arguments)

    start_logging()
    try:
        options.run(options)
    except LogitgateError as error:
        print(f"logitgate: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # A reader such as `head` left early.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def entry_point() -> int:
    # Ctrl-C ends the process at once, where KeyboardInterrupt would wait for a model to load.
    # A running server installs its own handler, and lets its streams finish.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for variable, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(variable, value)
    return main()
