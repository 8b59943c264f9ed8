"""Runs a plug-in's factory, and puts the local engine around its logits."""

from backends.local.device_ops import drawing_for
from backends.local.engine import LanguageEngine
from backends.local.language import LocalLanguageModel
from backends.local.runners.plain import PlainRunner
from backends.local.runners.probe import first_logits
from backends.local.scheduler import Limits
from backends.local.sequences import MOST_READS
from backends.local.worker import Worker
from backends.plugins import Logits, Plugin, find_factory
from backends.sandbox import Sandbox
from backends.vocabulary import Vocabulary
from schemas.config import ModelSettings
from schemas.errors import SetupError

_RUNNING = 32


def make_plugin(name: str, settings: ModelSettings, worker: Worker) -> Plugin:
    """On the device's thread, with `auto` resolved."""
    factory = find_factory(name)
    plugin = worker.call(
        lambda: factory(settings.model_copy(update={"device": str(worker.device)}))
    )
    if not isinstance(plugin, Plugin):
        raise SetupError(f"{name} must return a Plugin, not a {type(plugin).__name__}")
    return plugin


def around_logits(
    logits: Logits, length: int, vocabulary: Vocabulary, worker: Worker, sandbox: Sandbox
) -> LocalLanguageModel:
    # Its slots hold nothing, and a prompt that was cut into chunks would be run again for each.
    capacity = length * _RUNNING
    runner = worker.call(lambda: PlainRunner(logits, len(vocabulary), capacity))
    draw = worker.call(lambda: drawing_for(worker.device, lambda: first_logits(runner)))
    engine = LanguageEngine(runner, Limits(capacity, MOST_READS, _RUNNING), draw=draw)
    return LocalLanguageModel(worker, vocabulary, sandbox, length).start(engine)
