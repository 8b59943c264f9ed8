"""GET /v1/models."""

from typing import Literal, TypedDict

ModelKind = Literal["language model", "reranker", "decision model", "embedding model", "relay"]


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    kind: ModelKind
    max_model_len: int | None


class SystemOneCard(TypedDict):
    name: str
    description: str
    release_date: str


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
    models: list[SystemOneCard]
    """The same models and `jev-latest`, as System One clients read them."""
