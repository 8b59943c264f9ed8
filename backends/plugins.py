"""A backend from outside: what its factory returns, and how the factory is found."""

import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, cast

from tokenizers import Tokenizer

from backends.base import LanguageBackend
from schemas.config import ModelSettings
from schemas.errors import SetupError
from schemas.wire import suggestion

ENTRY_POINTS = "logitgate.backends"

Logits = Callable[[Sequence[int], int], Any]
"""For tokens and a count, the logits after each of the last `count`: (count, vocabulary_size)."""


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """It has either `logits`, around which we run our engine, or a whole `backend`."""

    tokenizer: Tokenizer
    end_token: str
    context_length: int
    logits: Logits | None = None
    backend: LanguageBackend | None = None
    chat_template: str | None = None
    vocabulary_size: int | None = None
    """The logits' width, if it is more than the tokenizer's size."""


Factory = Callable[[ModelSettings], Plugin]


def find_factory(name: str) -> Factory:
    """By `module:factory`, or by the name of an entry point."""
    if ":" in name:
        # Last, so that no file in the working directory stands in for an installed module.
        if (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)
        return cast(Factory, pkgutil.resolve_name(name))
    installed = entry_points(group=ENTRY_POINTS)
    if name not in installed.names:
        hint = suggestion(name, installed.names) or ". A factory is named as module:factory"
        raise SetupError(f"no installed package has a backend named {name}{hint}")
    return cast(Factory, installed[name].load())
