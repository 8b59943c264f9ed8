"""The models that a server offers, by name."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from backends.base import Backend
from gateway.chat.model import LanguageModel
from gateway.decisions.decider import Decider
from gateway.decisions.readouts.base import Readout
from gateway.embeddings import Embedder
from gateway.rerank.service import Reranker
from schemas.decisions import DEFAULT_MODEL, DecisionOptions, ReadoutName
from schemas.errors import InvalidRequestError, ModelNotFoundError
from schemas.models import ModelCard, ModelKind, ModelList


@dataclass(frozen=True)
class DecisionModel:
    """One that can do nothing else."""

    backend: Backend


Model = LanguageModel | Reranker | DecisionModel | Embedder
Loaded = tuple[Model, dict[ReadoutName, Readout]]
ModelT = TypeVar("ModelT", LanguageModel, Reranker, Embedder)

# In the order of preference for decisions.
_KINDS: Mapping[type[Model], ModelKind] = {
    DecisionModel: "decision model",
    LanguageModel: "language model",
    Reranker: "reranker",
    Embedder: "embedding model",
}


class Registry:
    """One model may stand under several names."""

    def __init__(
        self,
        models: Mapping[str, Model],
        deciders: Mapping[str, Decider] = {},
        decision_model: str | None = None,
    ) -> None:
        self.models = models
        self.deciders = deciders
        self._decision_model = decision_model
        self._created = int(time.time())

    def pick(self, kind: type[ModelT], name: str | None) -> tuple[str, ModelT]:
        fitting = {known: model for known, model in self.models.items() if isinstance(model, kind)}
        if name and name in fitting:
            return name, fitting[name]
        if name and name in self.models:
            message = f"`{name}` is {_a(type(self.models[name]))}, not {_a(kind)}."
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
        return any(readout.takes_images for readout in readouts)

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
