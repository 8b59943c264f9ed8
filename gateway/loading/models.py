"""Loads every model of a server."""

from backends.checkpoint import loading
from backends.local.loading import LocalLoader
from gateway.decisions.calibration import read_calibration
from gateway.decisions.decider import Decider
from gateway.loading.language import load_chat_model, load_decision_model
from gateway.loading.plugins import load_plugin
from gateway.loading.remote import load_remote
from gateway.loading.retrieval import load_embedder, load_reranker
from gateway.loading.sources import Source, open_sources
from gateway.registry import Loaded, Model, Registry
from gateway.relay.service import Relay
from schemas.calibration import Calibration
from schemas.config import ModelOptions, Settings
from schemas.errors import SetupError

_LOADERS = {
    "language model": load_chat_model,
    "decision model": load_decision_model,
    "reranker": load_reranker,
    "embedding model": load_embedder,
}


def load_models(settings: Settings, loader: LocalLoader) -> Registry:
    sources = open_sources(settings)
    calibrations = list(map(read_calibration, settings.calibration))
    models: dict[str, Model] = {}
    deciders: dict[str, Decider] = {}
    standby: dict[str, Relay] = {}
    with loader.together():
        for source in sources:
            options, pool = source.options, source.pool
            with loading(options.model):
                (model, readouts), fingerprint = _load(source, loader)
                decider = Decider(readouts, fingerprint)
                _configure(decider, options, calibrations)
            models |= dict.fromkeys(options.names, model)
            deciders |= dict.fromkeys(options.names if readouts else (), decider)
            if pool and source.could_be_relayed:
                standby |= dict.fromkeys(options.names, Relay(pool, loader.sandbox))
    fingerprints = {decider.fingerprint for decider in deciders.values()}
    for path, calibration in zip(settings.calibration, calibrations, strict=True):
        if calibration.fingerprint not in fingerprints:
            raise SetupError(
                f"{path} was made for other weights (those of {calibration.model}) than any "
                "that are loaded. Run `logitgate calibrate` again."
            )
    if settings.decision_model not in (None, *deciders):
        raise SetupError(f"decision_model: {settings.decision_model} can't make decisions")
    return Registry(models, deciders, settings.decision_model, standby)


def _load(source: Source, loader: LocalLoader) -> tuple[Loaded, str]:
    """With what a calibration file must match. Where we see no weights, that is the name."""
    options, checkpoint, pool = source.options, source.checkpoint, source.pool
    if pool and checkpoint:
        return load_remote(checkpoint, options, pool, loader.sandbox), f"upstream:{options.model}"
    if pool:
        return (Relay(pool, loader.sandbox), {}), ""
    if checkpoint:
        return _LOADERS[checkpoint.kind](checkpoint, options, loader), checkpoint.fingerprint()
    return load_plugin(str(options.backend), options, loader), f"{options.backend}:{options.model}"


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
