"""GET /v1/models."""

from typing import Literal

from typing_extensions import TypedDict

ModelKind = Literal["language model", "reranker"]


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    kind: ModelKind
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
