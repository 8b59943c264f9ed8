"""The models that a server offers, by name."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from backends.base import Backend
from gateway.chat.model import LanguageModel
from gateway.decisions.decider import Decider
from gateway.decisions.readouts.base import Readout
from gateway.embeddings import Embedder
from gateway.relay.service import Relay
from gateway.rerank.service import Reranker
from schemas.decisions import DEFAULT_MODEL, DecisionOptions, ReadoutName
from schemas.errors import InvalidRequestError, ModelNotFoundError
from schemas.models import ModelCard, ModelKind, ModelList


@dataclass(frozen=True)
class DecisionModel:
    """One that can do nothing else."""

    backend: Backend


Model = LanguageModel | Reranker | DecisionModel | Embedder | Relay
Loaded = tuple[Model, dict[ReadoutName, Readout]]

# In the order of preference for decisions.
_KINDS: Mapping[type[Model], ModelKind] = {
    DecisionModel: "decision model",
    LanguageModel: "language model",
    Reranker: "reranker",
    Embedder: "embedding model",
    Relay: "relay",
}


class Registry:
    """One model may stand under several names."""

    def __init__(
        self,
        models: Mapping[str, Model],
        deciders: Mapping[str, Decider] = {},
        decision_model: str | None = None,
        standby: Mapping[str, Relay] = {},
    ) -> None:
        """A model whose upstream was down at start has a `standby`, in case it takes only text."""
        self._models = models
        self._deciders = deciders
        self._standby = standby
        self._decision_model = decision_model
        self._created = int(time.time())
        firsts = {id(model): name for name, model in reversed([*models.items()])}
        self._first_names = {name: firsts[id(model)] for name, model in models.items()}

    @property
    def models(self) -> Mapping[str, Model]:
        standby = self._standby.items()
        return {**self._models, **{k: v for k, v in standby if v.backend.kind == "openai"}}

    @property
    def deciders(self) -> Mapping[str, Decider]:
        models = self.models
        return {k: v for k, v in self._deciders.items() if not isinstance(models.get(k), Relay)}

    def first_name(self, name: str) -> str:
        """A model has one queue and one set of metrics, whatever a request calls it."""
        return self._first_names.get(name, name)

    def pick[ModelT: (LanguageModel, Reranker, Embedder)](
        self, kind: type[ModelT], name: str | None
    ) -> tuple[str, ModelT]:
        fitting = {known: model for known, model in self.models.items() if isinstance(model, kind)}
        return self._one_of(fitting, kind, name)

    def pick_or_relay[ModelT: (LanguageModel, Reranker, Embedder)](
        self, kind: type[ModelT], name: str | None
    ) -> tuple[str, ModelT | Relay]:
        """What a relayed model is isn't known, so it is the default only if no other fits."""
        models = self.models.items()
        fitting: dict[str, ModelT | Relay] = {k: v for k, v in models if isinstance(v, kind)}
        if name or not fitting:
            fitting |= {known: model for known, model in models if isinstance(model, Relay)}
        return self._one_of(fitting, kind, name)

    def _one_of[T](
        self, fitting: Mapping[str, T], kind: type[Model], name: str | None
    ) -> tuple[str, T]:
        if name and name in fitting:
            return name, fitting[name]
        if name and name in self.models:
            message = f"`{name}` is {_a(type(self.models[name]))}, not {_a(kind)}."
            if isinstance(self.models[name], Relay):
                message = f"`{name}` is a relay, which passes on only chat and embeddings."
            raise InvalidRequestError(message, param="model")
        if name or not fitting:
            raise self._not_found(f"model `{name[:200]}`" if name else _KINDS[kind])
        if len({id(model) for model in fitting.values()}) > 1:
            message = f"`model` must name one of: {', '.join(fitting)}."
            raise InvalidRequestError(message, param="model")
        return next(iter(fitting.items()))

    def pick_decider(self, request: DecisionOptions) -> tuple[str, Decider]:
        if (name := request.model) in (None, "", DEFAULT_MODEL) and name not in self.deciders:
            name = self._decision_model or min(
                self.deciders, key=partial(self._rank, request), default=None
            )
        if isinstance(self.models.get(name or ""), Relay):
            message = f"`{name}` is a relay, whose upstream can't score given text for decisions."
            raise InvalidRequestError(message, param="model")
        if name is None or name not in self.deciders:
            raise self._not_found(
                f"model `{name[:200]}` for decisions" if name else "model for decisions"
            )
        return name, self.deciders[name]

    def _rank(self, request: DecisionOptions, name: str) -> tuple[bool, bool, int]:
        lacks_readout = request.readout not in ("auto", *self.deciders[name].readouts)
        return lacks_readout, name != DEFAULT_MODEL, list(_KINDS).index(type(self.models[name]))

    @property
    def takes_images(self) -> bool:
        readouts = (each for one in self.deciders.values() for each in one.readouts.values())
        has_relay = self._standby or any(isinstance(each, Relay) for each in self._models.values())
        return bool(has_relay) or any(readout.takes_images for readout in readouts)

    def card(self, name: str) -> ModelCard:
        if (model := self.models.get(name)) is None:
            raise self._not_found(f"model `{name[:200]}`")
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "logitgate",
            "kind": _KINDS[type(model)],
            "max_model_len": model.backend.context_length,
        }

    def listing(self) -> ModelList:
        cards = [self.card(name) for name in self.models]
        descriptions = {
            card["id"]: f"A {card['kind']}." for card in cards if card["id"] in self.deciders
        }
        if descriptions:
            default, _ = self.pick_decider(DecisionOptions())
            descriptions.setdefault(DEFAULT_MODEL, f"The default for decisions: {default}.")
        loaded = time.strftime("%Y-%m-%d", time.gmtime(self._created))
        return {
            "object": "list",
            "data": cards,
            "models": [
                {"name": name, "description": text, "release_date": loaded}
                for name, text in descriptions.items()
            ],
        }

    def close(self) -> None:
        for model in self.models.values():
            model.backend.close()

    def _not_found(self, missing: str) -> ModelNotFoundError:
        message = f"This server has no {missing}. Its models are: {', '.join(self.models)}."
        return ModelNotFoundError(message, param="model")


def _a(kind: type[Model]) -> str:
    return f"{'an' if kind is Embedder else 'a'} {_KINDS[kind]}"
