"""The models that a server offers, by name."""

import time
from collections.abc import Mapping
from typing import TypeVar

from gateway.chat.model import LanguageModel
from gateway.rerank.service import Reranker
from schemas.errors import InvalidRequestError, ModelNotFoundError
from schemas.models import ModelCard, ModelKind

Model = LanguageModel | Reranker
ModelT = TypeVar("ModelT", LanguageModel, Reranker)

_KINDS: Mapping[type[Model], ModelKind] = {LanguageModel: "language model", Reranker: "reranker"}


class Registry:
    """One model may stand under several names."""

    def __init__(self, models: Mapping[str, Model]) -> None:
        self.models = models
        self._created = int(time.time())

    def pick(self, kind: type[ModelT], name: str | None) -> tuple[str, ModelT]:
        fitting = {known: model for known, model in self.models.items() if isinstance(model, kind)}
        if name and name in fitting:
            return name, fitting[name]
        if name and name in self.models:
            message = f"`{name}` is a {_KINDS[type(self.models[name])]}, not a {_KINDS[kind]}."
            raise InvalidRequestError(message, param="model")
        if name or not fitting:
            raise self._not_found(f"model `{name[:200]}`" if name else _KINDS[kind])
        if len({id(model) for model in fitting.values()}) > 1:
            message = f"`model` must name one of: {', '.join(fitting)}."
            raise InvalidRequestError(message, param="model")
        return next(iter(fitting.items()))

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

    def cards(self) -> list[ModelCard]:
        return [self.card(name) for name in self.models]

    def close(self) -> None:
        for model in self.models.values():
            model.backend.close()

    def _not_found(self, missing: str) -> ModelNotFoundError:
        message = f"This server has no {missing}. Its models are: {', '.join(self.models)}."
        return ModelNotFoundError(message, param="model")
