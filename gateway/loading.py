"""From settings to loaded models."""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from backends.checkpoint import (
    Checkpoint,
    fetch_tokenizer,
    load_tokenizer,
    loading,
    open_checkpoint,
)
from backends.local.loading import LocalLoader
from backends.vocabulary import check_tokenizer_fits, read_vocabulary
from gateway.chat.model import LanguageModel, assemble, default_sampling, stop_tokens
from gateway.chat.template import read_template
from gateway.registry import Model, Registry
from gateway.rerank.pairs import PairEncoder
from gateway.rerank.service import Reranker
from schemas.config import ModelOptions, ModelSettings, Settings
from schemas.errors import SetupError

_FOR_EVERY_MODEL = {"device", "dtype"}


def load_models(settings: Settings, loader: LocalLoader) -> Registry:
    entries = settings.named_models()
    # Every name is checked before the first long download.
    checkpoints = []
    for entry in entries:
        with loading(entry.model):
            checkpoints.append(open_checkpoint(entry.model))
    only_rerankers = all(checkpoint.kind == "reranker" for checkpoint in checkpoints)
    models: dict[str, Model] = {}
    for entry, checkpoint in zip(entries, checkpoints, strict=True):
        is_language = checkpoint.kind == "language model"
        options = _inherit(entry, settings, everything=is_language or only_rerankers)
        with loading(entry.model):
            model = (_language_model if is_language else _reranker)(checkpoint, options, loader)
        models |= dict.fromkeys(entry.names, model)
    return Registry(models)


def _inherit(entry: ModelSettings, settings: Settings, *, everything: bool) -> ModelSettings:
    """A server-wide tokenizer or length is meant for the language models, if there are any."""
    shared = set(ModelOptions.model_fields) if everything else _FOR_EVERY_MODEL
    unset = shared - entry.model_fields_set - {"served_model_name"}
    return entry.model_copy(update={name: getattr(settings, name) for name in unset})


def _language_model(
    checkpoint: Checkpoint, options: ModelOptions, loader: LocalLoader
) -> LanguageModel:
    tokenizer = _tokenizer(checkpoint, options)
    if options.chat_template:
        tokenizer.chat_template = _template_text(options.chat_template)
    start, end = options.reasoning_start, options.reasoning_end
    if bool(start) != bool(end):
        raise SetupError("reasoning_start and reasoning_end must be set together")
    template = read_template(tokenizer, (start, end) if start and end else None)
    generation = checkpoint.generation_config()
    stops = stop_tokens(generation, tokenizer, template)
    vocabulary = read_vocabulary(tokenizer, checkpoint.vocabulary_size, stops)
    backend = loader.language_model(checkpoint, vocabulary, options)
    defaults = default_sampling(generation)
    return assemble(backend, tokenizer, template, vocabulary, defaults, loader.sandbox, options)


def _reranker(checkpoint: Checkpoint, options: ModelOptions, loader: LocalLoader) -> Reranker:
    if options.chat_template or options.cache_tokens:
        raise SetupError("a reranker takes neither chat_template nor cache_tokens")
    tokenizer = _tokenizer(checkpoint, options)
    check_tokenizer_fits(tokenizer, checkpoint.vocabulary_size)
    backend = loader.cross_encoder(checkpoint, options)
    return Reranker(backend, PairEncoder(tokenizer, backend.context_length))


def _tokenizer(checkpoint: Checkpoint, options: ModelOptions) -> PreTrainedTokenizerBase:
    return load_tokenizer(
        fetch_tokenizer(options.tokenizer) if options.tokenizer else checkpoint.folder
    )


def _template_text(path_or_text: str) -> str:
    if "{{" in path_or_text or "{%" in path_or_text:
        return path_or_text
    try:
        return Path(path_or_text).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"can't read the chat template {path_or_text}: {error}") from error
