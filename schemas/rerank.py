"""POST /v1/rerank."""

from collections.abc import Mapping
from typing import ClassVar, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from schemas.wire import Unsupported, Wire

MAX_DOCUMENTS = 10_000


class Document(Wire):
    text: str


class RerankRequest(Wire):
    harmless = frozenset({"user"})
    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        **dict.fromkeys(("max_chunks_per_doc", "max_tokens_per_doc"), Unsupported()),
        **dict.fromkeys(("truncate", "truncation"), Unsupported((False,))),
        "instruction": Unsupported(("",)),
    }

    model: str | None = None
    """May be left out when the server has one reranker."""
    query: str = Field(min_length=1)
    documents: list[Document | str] = Field(max_length=MAX_DOCUMENTS)
    top_n: int = Field(0, ge=-1)
    """How many results to return. 0 and -1 return all."""
    return_documents: bool = False
    return_margin: bool = False
    """Add each document's raw logit as `margin`."""


class DocumentText(TypedDict):
    text: str


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    margin: NotRequired[float]
    document: NotRequired[DocumentText]


class RerankUsage(TypedDict):
    total_tokens: int


class Ranking(TypedDict):
    id: str
    model: str
    results: list[RerankResult]
    usage: RerankUsage
