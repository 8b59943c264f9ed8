"""What a sentence-transformers checkpoint says about itself. None of that library is imported."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backends.sentence_settings import CONFIG_FILES, Reading, read_settings
from schemas.errors import SetupError
from schemas.models import ModelKind

_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")
# Older releases have a flag for each mode, and join the results in this order.
_POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Module:
    name: str
    path: str
    config: Mapping[str, Any]


@dataclass(frozen=True)
class Chain:
    """The modules after the transformer. A checkpoint that isn't that library's has none."""

    modules: Sequence[Module]
    reading: Reading
    settings: Mapping[str, Any]
    """config_sentence_transformers.json"""

    def find(self, name: str) -> Module | None:
        return next((module for module in self.modules if module.name == name), None)

    @property
    def kind(self) -> ModelKind | None:
        if not self.modules:
            return None
        last = self.modules[-1]
        gives_scores = (
            last.name == "LogitScore" or last.config.get("module_output_name") == "scores"
        )
        return "reranker" if gives_scores else "embedding model"

    @property
    def pooling_modes(self) -> list[str]:
        config = self.modules[0].config
        flagged = [
            mode for flag, mode in _POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")
        ]
        modes = config.get("pooling_mode") or flagged or "mean"
        return [modes] if isinstance(modes, str) else list(modes)

    @property
    def prompts(self) -> Mapping[str, str]:
        return self.settings.get("prompts") or {}

    @property
    def default_prompt(self) -> str:
        return self.prompts.get(self.settings.get("default_prompt_name") or "", "")

    @property
    def pools_prompt(self) -> bool:
        pooling = self.find("Pooling")
        return pooling is None or bool(pooling.config.get("include_prompt", True))


NO_CHAIN = Chain((), Reading(), {})


def read_chain(folder: Path, fetch: Callable[[list[str]], object]) -> Chain:
    """`fetch` brings files with such names into the folder."""
    if not (entries := _read(folder / "modules.json")):
        return NO_CHAIN
    names = [entry["type"].rpartition(".")[2] for entry in entries]
    is_own = all(entry["type"].startswith("sentence_transformers.") for entry in entries)
    first, *rest = names
    is_pooled = rest[:1] == ["Pooling"] and all(name in _AFTER_POOLING for name in rest[1:])
    is_known = first == "Transformer" and (rest in ([], ["LogitScore"]) or is_pooled)
    if not is_own or not is_known or entries[0]["path"]:
        listed = ", ".join(names if is_own else (entry["type"] for entry in entries))
        raise SetupError(f"its modules.json has a chain that is not supported: {listed}")
    paths = [entry["path"] for entry in entries[1:]]
    if paths:
        fetch([f"{path}/config.json" for path in paths])
    modules = [
        Module(name, path, _read(folder / path / "config.json") or {})
        for name, path in zip(rest, paths, strict=True)
    ]
    for module in modules:
        if not module.config and module.name not in ("Normalize", "Dropout"):
            raise SetupError(f"it lacks {module.path}/config.json")
    if (
        modules
        and modules[-1].config.get("module_output_name") == "scores"
        and modules[-1].config["out_features"] > 2
    ):
        raise SetupError("it has more than two labels, and a reranker has one or two")
    transformer: Any = next(filter(None, (_read(folder / name) for name in CONFIG_FILES)), {})
    settings = _read(folder / "config_sentence_transformers.json") or {}
    chain = Chain(modules, read_settings(transformer), settings)
    # The library pools all of a chat template, whatever the setting.
    if chain.default_prompt and not chain.pools_prompt and not chain.reading.takes_messages:
        raise SetupError("it pools without its prompt (include_prompt), which is not supported")
    return chain


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else None
