"""Loads every model of a server, and gives each its share of the settings."""

from backends.checkpoint import loading, open_checkpoint
from backends.local.loading import LocalLoader
from gateway.decisions.calibration import read_calibration
from gateway.decisions.decider import Decider
from gateway.loading.language import load_chat_model, load_decision_model
from gateway.loading.retrieval import load_embedder, load_reranker
from gateway.registry import Model, Registry
from schemas.calibration import Calibration
from schemas.config import ModelOptions, ModelSettings, Settings
from schemas.errors import SetupError

_FOR_EVERY_MODEL = {"device", "dtype", "encoder_chunk_size"}
_FOR_RETRIEVAL = ("reranker", "embedding model")
_LOADERS = {
    "language model": load_chat_model,
    "decision model": load_decision_model,
    "reranker": load_reranker,
    "embedding model": load_embedder,
}


def load_models(settings: Settings, loader: LocalLoader) -> Registry:
    entries = settings.named_models()
    # Every name is checked before the first long download.
    checkpoints = []
    for entry in entries:
        with loading(entry.model):
            checkpoints.append(
                open_checkpoint(entry.model, as_reranker=entry.as_reranker or settings.as_reranker)
            )
    if any(each.encoder_chunk_size for each in (settings, *entries)) and not any(
        each.kalm for each in checkpoints
    ):
        raise SetupError("encoder_chunk_size is only for KaLM's rerankers")
    calibrations = list(map(read_calibration, settings.calibration))
    only_retrieval = all(checkpoint.kind in _FOR_RETRIEVAL for checkpoint in checkpoints)
    models: dict[str, Model] = {}
    deciders: dict[str, Decider] = {}
    for entry, checkpoint in zip(entries, checkpoints, strict=True):
        is_language = checkpoint.kind not in _FOR_RETRIEVAL
        options = _inherit(entry, settings, everything=is_language or only_retrieval)
        with loading(entry.model):
            model, readouts = _LOADERS[checkpoint.kind](checkpoint, options, loader)
            decider = Decider(readouts, checkpoint.fingerprint())
            _configure(decider, options, calibrations)
        models |= dict.fromkeys(entry.names, model)
        deciders |= dict.fromkeys(entry.names if readouts else (), decider)
    fingerprints = {decider.fingerprint for decider in deciders.values()}
    for path, calibration in zip(settings.calibration, calibrations, strict=True):
        if calibration.fingerprint not in fingerprints:
            raise SetupError(
                f"{path} was made for other weights (those of {calibration.model}) than any "
                "that are loaded. Run `logitgate calibrate` again."
            )
    if settings.decision_model not in (None, *deciders):
        raise SetupError(f"decision_model: {settings.decision_model} can't make decisions")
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
        known = ", ".join(decider.readouts) or "none"
        raise SetupError(f"it has no `{decider.default}` readout. It has: {known}")


def _inherit(entry: ModelSettings, settings: Settings, *, everything: bool) -> ModelSettings:
    """A server-wide tokenizer or length is meant for the language models, if there are any."""
    shared = set(ModelOptions.model_fields) if everything else _FOR_EVERY_MODEL
    unset = shared - entry.model_fields_set - {"served_model_name"}
    return entry.model_copy(update={name: getattr(settings, name) for name in unset})
