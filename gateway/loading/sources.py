"""Where each model comes from, and which of the settings are its own."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from backends.checkpoint import Checkpoint, loading, open_checkpoint
from backends.remote.loading import open_pool
from backends.remote.pool import Pool
from gateway.loading.remote import remote_checkpoint
from schemas.config import ModelOptions, ModelSettings, Settings
from schemas.errors import SetupError

_ALL = ModelOptions.model_fields.keys() - {"served_model_name"}
_UPSTREAM = {"upstream", "upstream_kind", "upstream_model", "upstream_key_env"}
_PLUGIN = {"backend", "backend_options"}
_ENGINE = {"prompt_lookup", "gpu_memory_utilization"}
_LOCAL = {"device", "dtype", "cache_tokens", "encoder_chunk_size", *_ENGINE}
_NOT_FOR_PLUGINS = {
    *_ENGINE,
    "trust_remote_code",
    "tokenizer",
    "cache_tokens",
    "as_reranker",
    "encoder_chunk_size",
}
_FOR_EVERY_KIND = {
    "trust_remote_code",
    "device",
    "dtype",
    "encoder_chunk_size",
    "as_reranker",
    *_UPSTREAM,
    *_PLUGIN,
}


@dataclass(frozen=True)
class Source:
    """A plug-in has neither a checkpoint nor a pool. A relay has only a pool."""

    options: ModelSettings
    checkpoint: Checkpoint | None = None
    pool: Pool | None = None

    @property
    def is_for_retrieval(self) -> bool:
        kind = self.checkpoint and self.checkpoint.kind
        return kind in ("reranker", "embedding model")

    @property
    def could_be_relayed(self) -> bool:
        """Its upstream hasn't answered yet, and a relay would honour all of its settings."""
        given = self.options.model_dump(exclude_defaults=True).keys() & self.usable[1]
        return bool(self.pool and self.pool.kind is None and given <= _UPSTREAM)

    @property
    def usable(self) -> tuple[str, Collection[str]]:
        """What to call it, and the settings that it can honour."""
        if self.pool and self.checkpoint:
            return "a model on an upstream", _ALL - _LOCAL - _PLUGIN
        if self.pool:
            return "a relayed model", _UPSTREAM
        if self.checkpoint:
            return "a local model", _ALL - _UPSTREAM - _PLUGIN
        return "a plug-in", _ALL - _UPSTREAM - _NOT_FOR_PLUGINS


def open_sources(settings: Settings) -> list[Source]:
    """Every name is checked before the first long download."""
    entries = settings.named_models()
    completed = (_inherit(entry, settings, _FOR_EVERY_KIND) for entry in entries)
    sources = [_open(each, has_tenants=settings.has_tenants) for each in completed]
    for entry, source in zip(entries, sources, strict=True):
        _refuse_unusable(entry, [source])
    _refuse_unusable(settings, sources)
    if any(each.encoder_chunk_size for each in (settings, *entries)) and not any(
        each.checkpoint and each.checkpoint.kalm for each in sources
    ):
        raise SetupError("encoder_chunk_size is only for KaLM's rerankers")
    # A server-wide tokenizer or length is meant for the language models, if there are any.
    only_retrieval = all(source.is_for_retrieval for source in sources)
    return [
        source
        if source.is_for_retrieval and not only_retrieval
        else replace(source, options=_inherit(source.options, settings, source.usable[1]))
        for source in sources
    ]


def _open(options: ModelSettings, *, has_tenants: bool) -> Source:
    if options.upstream:
        with loading(options.model):
            pool = open_pool(options, has_tenants=has_tenants)
        return Source(options, remote_checkpoint(pool, options), pool)
    if options.backend:
        return Source(options)
    with loading(options.model):
        return Source(
            options,
            open_checkpoint(
                options.model,
                as_reranker=options.as_reranker,
                trusts_code=options.trust_remote_code,
            ),
        )


def _inherit(entry: ModelSettings, settings: Settings, names: Collection[str]) -> ModelSettings:
    unset = set(names) - entry.model_fields_set
    if entry.upstream and settings.upstream not in ([], entry.upstream):
        unset -= _UPSTREAM  # They belong to the server-wide upstream, and one of them is its key.
    return entry.model_copy(update={name: getattr(settings, name) for name in unset})


def _refuse_unusable(given: ModelOptions, sources: Sequence[Source]) -> None:
    for name in sorted(given.model_dump(exclude_defaults=True).keys() & _ALL):
        if not any(name in source.usable[1] for source in sources):
            first = sources[0]
            raise SetupError(f"{name} is not for {first.usable[0]}, such as {first.options.model}")
