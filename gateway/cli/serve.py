"""Serve models over an OpenAI-compatible API."""

import argparse

from gateway.cli.settings import add_model_flags, read_settings
from gateway.http.listener import Listener
from schemas.config import DEFAULT_MODELS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "models",
        nargs="*",
        metavar="MODEL",
        help=f"hub ids or folders (default: {' and '.join(DEFAULT_MODELS)})",
    )
    add("--host", help="the address to listen on (default: 127.0.0.1)")
    add("--port", help="the port to listen on (default: 8000; 0 picks a free one)")
    add("--config", metavar="FILE", help="a TOML file of settings")
    add_model_flags(parser)
    add("--served-model-name", nargs="+", metavar="NAME", help="names to serve the models under")
    add("--max-model-len", metavar="TOKENS", help="a context shorter than the model's own")
    add("--chat-template", metavar="FILE", help="a Jinja chat template, or a file that holds one")
    add("--cache-tokens", metavar="TOKENS", help="the size of each language model's cache")


def run(options: argparse.Namespace) -> None:
    settings = read_settings(vars(options), options.config)
    # The port is claimed first, so that a taken one is reported before any model loads.
    with Listener(settings.host, settings.port) as listener:
        from gateway.http.server import serve
        from gateway.loading import load_models

        serve(load_models(settings), listener)
