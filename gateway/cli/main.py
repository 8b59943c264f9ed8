"""Parses the command line. Commands import the heavy libraries only once they run."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from gateway.cli import bench, calibrate, decide, generate, rerank, serve, soak
from gateway.cli.logs import start_logging
from schemas.errors import LogitgateError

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
    for command in (serve, generate, decide, calibrate, rerank, bench, soak):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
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
