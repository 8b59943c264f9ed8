"""Gathers settings from a TOML file, the environment and flags."""

import argparse
import os
import re
import tomllib
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from schemas.config import KEY_PATTERN, Settings
from schemas.errors import SetupError
from schemas.wire import explain

if TYPE_CHECKING:
    from gateway.registry import Registry

_PREFIX = "LOGITGATE_"


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="auto (the default), cpu, cuda or cuda:N")
    add("--dtype", help="auto (the default), float32, bfloat16 or float16")
    add("--tokenizer", help="a hub id or folder to take the tokenizer from")
    add("--trust-remote-code", action="store_true", default=None, help="run a checkpoint's code")
    add("--upstream", action="append", metavar="URL", help="a server that runs it; repeat for more")
    add("--upstream-kind", metavar="KIND", help="auto (default), vllm, sglang, llama.cpp or openai")
    add("--upstream-model", metavar="NAME", help="what the upstream calls the model")
    add("--upstream-key-env", metavar="VARIABLE", help="the variable that holds the upstream's key")
    add("--backend", metavar="NAME", help="a plug-in: an entry point, or module:factory")


def add_reranker_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--as-reranker", action="store_true", default=None, help="a causal model answers yes or no")
    add("--encoder-chunk-size", metavar="N", help="tokens for each of KaLM's document states")


def add_client_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--api-key-env", metavar="VARIABLE", help="the variable with the server's key"
    )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number, 1 or more")
    return int(text)


def add_decision_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--readout", help="auto (the default), likelihood, letters, head or reranker"
    )
    parser.add_argument(
        "--calibration", action="append", metavar="FILE", help="from `logitgate calibrate`"
    )


def read_settings(flags: dict[str, Any], config_file: str | None = None) -> Settings:
    """Later sources win. An error names the flag, variable or key that the value came from."""
    config_file = config_file or os.environ.get(f"{_PREFIX}CONFIG")
    values = _read_file(config_file) if config_file else {}
    origins = dict.fromkeys(values, f"{config_file}: {{path}}")
    for name in Settings.model_fields:
        if value := os.environ.get(_PREFIX + name.upper()):
            values[name], origins[name] = value, _PREFIX + name.upper()
        if flags.get(name) not in (None, []):
            flag = "MODEL" if name == "models" else "--" + name.replace("_", "-")
            values[name], origins[name] = flags[name], flag
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        path, reason = explain(error.errors())
        key = (path or "").partition("[")[0].partition(".")[0]
        origin = origins.get(key, "{path}").replace("{path}", path or "settings")
        raise SetupError(f"{origin}: {reason}") from error


def loaded(settings: Settings) -> AbstractContextManager[Registry]:
    """The models, for a command that runs them with no server."""
    from backends.local.loading import LocalLoader
    from backends.sandbox import Sandbox
    from gateway.loading.models import load_models

    return closing(load_models(settings, LocalLoader(Sandbox())))


def with_filed_keys(settings: Settings) -> Settings:
    """One key a line. A line that starts with # is a comment."""
    if (path := settings.api_key_file) is None:
        return settings
    lines = enumerate(map(str.strip, _read_text(path).splitlines()), 1)
    keys = {number: line for number, line in lines if line and not line.startswith("#")}
    for number, key in keys.items():
        if not re.fullmatch(KEY_PATTERN, key):
            raise SetupError(f"{path}:{number}: a key must be printable ASCII, with no spaces")
    if not keys:
        raise SetupError(f"{path}: the file holds no key")
    return settings.model_copy(update={"api_key": [*settings.api_key, *keys.values()]})


def _read_file(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(_read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path}: not valid TOML: {error}") from error


def _read_text(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise SetupError(f"{path}: the file must be saved as UTF-8") from error
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from error
