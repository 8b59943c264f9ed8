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
from backends.decision_layouts import trained_head
from backends.local.loading import LocalLoader
from backends.local.parity import attempt
from backends.vision import VisionProcessor, stock_processor
from backends.vocabulary import check_tokenizer_fits, read_vocabulary
from gateway.chat.model import LanguageModel, assemble, default_sampling, stop_tokens
from gateway.chat.template import read_template, taking_strings
from gateway.decisions.calibration import read_calibration
from gateway.decisions.decider import Decider
from gateway.decisions.readouts.base import Readout
from gateway.decisions.readouts.head import Head
from gateway.decisions.readouts.letters import Letters
from gateway.decisions.readouts.likelihood import Likelihood
from gateway.decisions.readouts.pipeline import Pipeline
from gateway.decisions.readouts.relevance import Relevance
from gateway.registry import DecisionModel, Model, Registry
from gateway.rerank.pairs import PairEncoder
from gateway.rerank.service import Reranker
from schemas.calibration import Calibration
from schemas.config import ModelOptions, ModelSettings, Settings
from schemas.decisions import ReadoutName
from schemas.errors import SetupError

_FOR_EVERY_MODEL = {"device", "dtype"}

Loaded = tuple[Model, dict[ReadoutName, Readout]]


def load_models(settings: Settings, loader: LocalLoader) -> Registry:
    entries = settings.named_models()
    # Every name is checked before the first long download.
    checkpoints = []
    for entry in entries:
        with loading(entry.model):
            checkpoints.append(open_checkpoint(entry.model))
    calibrations = list(map(read_calibration, settings.calibration))
    only_rerankers = all(checkpoint.kind == "reranker" for checkpoint in checkpoints)
    models: dict[str, Model] = {}
    deciders: dict[str, Decider] = {}
    for entry, checkpoint in zip(entries, checkpoints, strict=True):
        is_language = checkpoint.kind != "reranker"
        options = _inherit(entry, settings, everything=is_language or only_rerankers)
        with loading(entry.model):
            model, readouts = _LOADERS[checkpoint.kind](checkpoint, options, loader)
            decider = Decider(readouts, checkpoint.fingerprint())
            _configure(decider, options, calibrations)
        models |= dict.fromkeys(entry.names, model)
        deciders |= dict.fromkeys(entry.names, decider)
    fingerprints = {decider.fingerprint for decider in deciders.values()}
    for path, calibration in zip(settings.calibration, calibrations, strict=True):
        if calibration.fingerprint not in fingerprints:
            raise SetupError(
                f"{path} was made for other weights (those of {calibration.model}) than any "
                "that are loaded. Run `logitgate calibrate` again."
            )
    return Registry(models, deciders, settings.decision_model)


def _configure(decider: Decider, options: ModelOptions, calibrations: list[Calibration]) -> None:
    own = [each for each in calibrations if each.fingerprint == decider.fingerprint]
    if len(own) > 1:
        raise SetupError("it has more than one calibration file")
    for calibration in own:
        decider.default, decider.temperatures = calibration.readout, calibration.temperatures
    if options.readout != "auto":
        decider.default = options.readout
    if decider.default not in (None, *decider.readouts):
        known = ", ".join(decider.readouts)
        raise SetupError(f"it has no `{decider.default}` readout, only: {known}")


def _inherit(entry: ModelSettings, settings: Settings, *, everything: bool) -> ModelSettings:
    """A server-wide tokenizer or length is meant for the language models, if there are any."""
    shared = set(ModelOptions.model_fields) if everything else _FOR_EVERY_MODEL
    unset = shared - entry.model_fields_set - {"served_model_name"}
    return entry.model_copy(update={name: getattr(settings, name) for name in unset})


def _chat_model(checkpoint: Checkpoint, options: ModelOptions, loader: LocalLoader) -> Loaded:
    model = _language_model(checkpoint, options, loader)
    return model, {"likelihood": Likelihood(model), "letters": Letters(model)}


def _decision_model(checkpoint: Checkpoint, options: ModelOptions, loader: LocalLoader) -> Loaded:
    if head := trained_head(checkpoint.folder):
        model = _language_model(checkpoint, options, loader)
        return DecisionModel(model.backend), {"head": Head(model, head)}
    tokenizer = _tokenizer(checkpoint, options)
    processor = stock_processor(checkpoint, tokenizer)
    backend = loader.decision_pipeline(checkpoint, processor or tokenizer, options)
    return DecisionModel(backend), {"head": Pipeline(backend, takes_images=processor is not None)}


def _language_model(
    checkpoint: Checkpoint, options: ModelOptions, loader: LocalLoader
) -> LanguageModel:
    tokenizer = _tokenizer(checkpoint, options)
    if processor := stock_processor(checkpoint, tokenizer):
        tokenizer.chat_template = tokenizer.chat_template or processor.chat_template
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = taking_strings(tokenizer, tokenizer.chat_template)
    vision, samples = None, []
    if processor:
        with attempt("Taking no images"):
            vision = VisionProcessor(processor, tokenizer.get_chat_template(), checkpoint)
            samples = vision.samples()
    start, end = options.reasoning_start, options.reasoning_end
    if bool(start) != bool(end):
        raise SetupError("reasoning_start and reasoning_end must be set together")
    template = read_template(tokenizer, (start, end) if start and end else None)
    generation = checkpoint.generation_config()
    stops = stop_tokens(generation, tokenizer, template)
    vocabulary = read_vocabulary(tokenizer, checkpoint.vocabulary_size, stops)
    backend = loader.language_model(checkpoint, vocabulary, options, samples)
    defaults = default_sampling(generation)
    return assemble(
        backend,
        tokenizer,
        template,
        vocabulary,
        defaults,
        loader.sandbox,
        options,
        vision if backend.takes_images else None,
    )


def _reranker(checkpoint: Checkpoint, options: ModelOptions, loader: LocalLoader) -> Loaded:
    if options.chat_template or options.cache_tokens:
        raise SetupError("a reranker takes neither chat_template nor cache_tokens")
    tokenizer = _tokenizer(checkpoint, options)
    check_tokenizer_fits(tokenizer, checkpoint.vocabulary_size)
    backend = loader.cross_encoder(checkpoint, options)
    model = Reranker(backend, PairEncoder(tokenizer, backend.context_length))
    return model, {"reranker": Relevance(model)}


_LOADERS = {"language model": _chat_model, "decision model": _decision_model, "reranker": _reranker}


def _tokenizer(checkpoint: Checkpoint, options: ModelOptions) -> PreTrainedTokenizerBase:
    if options.tokenizer:
        tokenizer = load_tokenizer(fetch_tokenizer(options.tokenizer))
    else:
        tokenizer = load_tokenizer(checkpoint.folder, is_renamed=checkpoint.is_renamed)
    if options.chat_template:
        tokenizer.chat_template = _template_text(options.chat_template)
    return tokenizer


def _template_text(path_or_text: str) -> str:
    if "{{" in path_or_text or "{%" in path_or_text:
        return path_or_text
    try:
        return Path(path_or_text).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"can't read the chat template {path_or_text}: {error}") from error
