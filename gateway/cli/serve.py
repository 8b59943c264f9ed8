"""Serve models over an OpenAI-compatible API."""

import argparse

from gateway.cli.health import record_url
from gateway.cli.logs import start_logging
from gateway.cli.settings import (
    add_decision_flags,
    add_model_flags,
    add_reranker_flags,
    read_settings,
    with_filed_keys,
)
from gateway.http.listener import Listener
from schemas.config import DEFAULT_MODELS
from schemas.errors import SetupError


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
    _add_operation_flags(parser)
    add_model_flags(parser)
    add(
        "--served-model-name",
        action="extend",
        nargs="+",
        metavar="NAME",
        help="names to serve models under",
    )
    add("--max-model-len", metavar="TOKENS", help="a context shorter than the model's own")
    add("--chat-template", metavar="FILE", help="a Jinja chat template, or a file that holds one")
    add("--cache-tokens", metavar="TOKENS", help="the size of each language model's cache")
    add("--jump-forward", action=argparse.BooleanOptionalAction, help="skip forced tokens (on)")
    add("--prompt-lookup", action=argparse.BooleanOptionalAction, help="draft repeated text (on)")
    add("--gpu-memory-utilization", metavar="SHARE", help="of free memory, for the cache (0.8)")
    add("--reasoning-start", metavar="TEXT", help="the marker that opens a thought")
    add("--reasoning-end", metavar="TEXT", help="the marker that closes a thought")
    add("--reasoning-closing", metavar="TEXT", help="what ends a thought when its budget is spent")
    add("--reasoning-grace", metavar="SHARE", help="how far past its budget a line may run (0.1)")
    add_reranker_flags(parser)
    add_decision_flags(parser)
    add("--decision-model", metavar="NAME", help="the model that `jev-latest` means")


def _add_operation_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("access and load").add_argument
    add("--api-key", action="append", metavar="KEY", help="a key that clients must send; repeat it")
    add("--api-key-file", metavar="FILE", help="more keys, one a line")
    add("--allow-no-key", action="store_true", default=None, help="even beyond loopback")
    add("--allowed-origins", metavar="URL,...", help="web pages that may call the server")
    add("--allowed-hosts", metavar="NAME,...", help="names that it answers to when it has no key")
    add("--max-queue", metavar="N", help="requests running or waiting, for each model (2048)")
    add("--rate-limit", metavar="N", help="requests a minute, for each key (no limit)")
    add("--request-timeout", metavar="SECONDS", help="how long a request may take (3600)")
    add("--shutdown-grace", metavar="SECONDS", help="how long requests may finish on exit (30)")
    add("--log-format", metavar="FORMAT", help="text (the default) or json")


def run(options: argparse.Namespace) -> None:
    settings = with_filed_keys(read_settings(vars(options), options.config))
    start_logging(as_json=settings.log_format == "json")
    # The port is claimed first, so that a taken one is reported before any model loads.
    with Listener(settings.host, settings.port) as listener:
        if not (listener.is_loopback or settings.api_key or settings.allow_no_key):
            raise SetupError(
                f"Other machines could use a server on {settings.host}. Give it --api-key, or "
                "--allow-no-key if something else keeps them out."
            )
        record_url(listener.url)
        from backends.local.loading import LocalLoader
        from backends.sandbox import Sandbox
        from gateway.http.server import serve
        from gateway.loading.models import load_models

        loader = LocalLoader(Sandbox())
        registry = load_models(settings, loader)
        loader.sandbox.warm_up()
        serve(registry, listener, settings, lambda: loader.has_failed)
