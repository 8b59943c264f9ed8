"""What an upstream says about itself: which engine it is, and what it calls the model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from backends.remote.link import KeyRefusedError, Link, MissingRouteError
from schemas.config import EngineKind, ModelSettings
from schemas.errors import ReplicaLostError, SetupError, UpstreamError

_KINDS: Mapping[object, EngineKind] = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama.cpp"}
_OLLAMA = "library"
_NAMES_SHOWN = 12
# SGLang takes prompts only up to this many tokens short of what it can hold.
_SGLANG_MARGIN = 6


@dataclass(frozen=True)
class Card:
    kind: EngineKind
    model: str
    api_path: str = "/v1"
    """Where OpenAI's routes are. Some hosted APIs have them under another name."""
    entry: Mapping[str, Any] = field(default_factory=dict)
    """The model's, in the upstream's list."""
    context_length: int | None = None
    """The most tokens that a prompt and its reply may have together, if the upstream tells."""
    slots: int = 0
    """How many replies a llama.cpp runs at once, each with a cache of its own. 0 is unknown."""


async def discover(link: Link, settings: ModelSettings) -> Card:
    forced = None if settings.upstream_kind == "auto" else settings.upstream_kind
    for path in ("/v1", ""):
        try:
            entries = (await link.json(f"{path}/models"))["data"] or []
            entry = _entry(entries, settings)
        except (MissingRouteError, KeyError, TypeError, ValueError):
            continue
        except (SetupError, UpstreamError) as error:
            # Hosted APIs may keep their list from a key, or serve more than it names.
            if forced != "openai" or isinstance(error, ReplicaLostError):
                raise
            return Card(forced, settings.upstream_model or settings.model, path)
        kind = forced or _KINDS.get(entry.get("owned_by"), "openai")
        card = Card(kind, entry["id"], path, entry, entry.get("max_model_len"))
        return await _with_limits(card, link)
    if forced == "openai":
        return Card(forced, settings.upstream_model or settings.model)
    raise SetupError(
        "it lists no models at /v1/models; if the URL is right, set upstream_kind to openai"
    )


async def _with_limits(card: Card, link: Link) -> Card:
    """The card, with what an engine tells only in its own way."""
    if card.kind == "sglang":
        info = await _optional(link, "/server_info")
        return replace(card, context_length=_sglang_limit(card.context_length, info))
    if card.kind == "llama.cpp":
        length = (card.entry.get("meta") or {}).get("n_ctx")
        slots = (await _optional(link, "/props")).get("total_slots") or 0
        return replace(card, context_length=length, slots=slots)
    return card


async def _optional(link: Link, path: str) -> Mapping[str, Any]:
    try:
        return await link.json(path) or {}
    except (MissingRouteError, KeyRefusedError):  # A proxy may keep the route from us.
        return {}


def _sglang_limit(stated: int | None, info: Mapping[str, Any]) -> int | None:
    """SGLang's longest prompt, which its KV pool may make shorter than the model's context."""
    if longest := info.get("max_req_input_len"):
        return int(longest)
    # The schema of its Rust front end has only the terms that the limit is worked out from.
    held = min(filter(None, (stated, info.get("max_total_num_tokens"))), default=None)
    return held and held - _SGLANG_MARGIN - info.get("num_reserved_tokens", 0)


def _entry(entries: Sequence[Mapping[str, Any]], settings: ModelSettings) -> Mapping[str, Any]:
    wanted = settings.upstream_model or settings.model
    # Ollama adds a tag, and Gemini a prefix.
    spellings = (wanted, f"{wanted}:latest", f"models/{wanted}")
    named = [each for each in entries if each["id"] in spellings]
    if not settings.upstream_model:
        bases = [each for each in entries if not each.get("parent")]  # Others are LoRA adapters.
        named += [each for each in bases if each.get("root") == wanted]
        # A server's only model is the one meant, except on Ollama, where it may not be pulled.
        is_alone = len({each.get("root") or each["id"] for each in bases}) == 1
        if is_alone and bases[0].get("owned_by") != _OLLAMA and not _is_another(bases[0], wanted):
            named += bases
    if named:
        return named[0]
    listed = ", ".join(each["id"] for each in entries[:_NAMES_SHOWN]) or "none"
    raise SetupError(f"it has no model {wanted}; set upstream_model to one of its own: {listed}")


def _is_another(entry: Mapping[str, Any], wanted: str) -> bool:
    """A family's sizes share a tokenizer, so only two different hub ids tell them apart."""
    names = {str(entry.get("root")).lower(), wanted.lower()}
    are_ids = all(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) for name in names)
    return are_ids and len(names) > 1 and not Path(wanted).exists()
