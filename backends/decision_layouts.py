"""The files that mark a checkpoint as trained for decisions."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from schemas.errors import SetupError

HEAD_WEIGHTS = "readout.safetensors"
_HEAD_CONFIG = "decision_config.json"
_LIBRARY_FILES = ("decision.json", "decision_template.jinja", "judge_config.json")
# Matilda's classes are empty subclasses of Qwen3.5's, so we need none of its remote code.
_RENAMED_TYPES = {
    "matilda_jev": "qwen3_5",
    "matilda_jev_text": "qwen3_5_text",
    "matilda_jev_vision": "qwen3_5_vision",
}


@dataclass(frozen=True)
class TrainedHead:
    """A linear layer over a causal model's last position, with a row for each option code."""

    codes: tuple[str, ...]
    temperature: float


def head_settings(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / _HEAD_CONFIG).exists():
        return None
    settings: dict[str, Any] = json.loads(path.read_bytes())
    if (version := settings.get("format_version", 1)) != 1:
        raise SetupError(f"{_HEAD_CONFIG} has format_version {version}, and only 1 is known")
    temperature = settings.get("temperature")
    if not (settings.get("codes") and isinstance(temperature, int | float) and temperature > 0):
        raise SetupError(f"{_HEAD_CONFIG} needs `codes` and a positive `temperature`")
    return settings


def trained_head(folder: Path) -> TrainedHead | None:
    """None for a head with another prompt, or whose state sees the question and can't be shared."""
    if (settings := head_settings(folder)) is None:
        return None
    is_causal = settings.get("attention_mode") != "noncausal_full_attention"
    if not is_causal or settings.get("prompt", "pplx") != "pplx":
        return None
    return TrainedHead(tuple(settings["codes"]), settings["temperature"])


def is_for_decisions(folder: Path, model_type: str) -> bool:
    names = (_HEAD_CONFIG, *_LIBRARY_FILES)
    return model_type == "jev" or any((folder / name).exists() for name in names)


def is_renamed(fields: dict[str, Any]) -> bool:
    return fields.get("model_type") in _RENAMED_TYPES


def with_stock_names(fields: dict[str, Any]) -> dict[str, Any]:
    """A config's fields as transformers' own classes know them."""
    stock = {
        name: with_stock_names(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if name != "auto_map"
    }
    if is_renamed(fields):
        stock["model_type"] = _RENAMED_TYPES[fields["model_type"]]
    return stock
