"""Reranking, as a document compressor."""

from collections.abc import Sequence

from langchain_core.callbacks import Callbacks
from langchain_core.documents import BaseDocumentCompressor, Document
from pydantic import PositiveInt

from langchain_logitgate._endpoint import Endpoint, Json

_ROUTE = "/rerank"


class LogitgateRerank(Endpoint, BaseDocumentCompressor):
    """Returns copies of the best documents, best first, with `relevance_score` in their metadata.

    Example:
        ```python
        LogitgateRerank(top_n=3).compress_documents(documents, "How long do refunds take?")
        ```
    """

    top_n: PositiveInt | None = 3
    """How many documents to keep. None keeps all."""

    def compress_documents(
        self, documents: Sequence[Document], query: str, callbacks: Callbacks | None = None
    ) -> list[Document]:
        if not documents:
            return []
        body = self._request(documents, query)
        return _ranked(documents, self.client.post(_ROUTE, body=body, cast_to=Json))

    async def acompress_documents(
        self, documents: Sequence[Document], query: str, callbacks: Callbacks | None = None
    ) -> list[Document]:
        if not documents:
            return []
        body = self._request(documents, query)
        return _ranked(documents, await self.async_client.post(_ROUTE, body=body, cast_to=Json))

    def _request(self, documents: Sequence[Document], query: str) -> Json:
        texts = [document.page_content for document in documents]
        return self._body(query=query, documents=texts, top_n=self.top_n)


def _ranked(documents: Sequence[Document], reply: Json) -> list[Document]:
    return [_scored(documents[result["index"]], result) for result in reply["results"]]


def _scored(document: Document, result: Json) -> Document:
    scores = {name: result[name] for name in ("relevance_score", "margin") if name in result}
    return document.model_copy(update={"metadata": document.metadata | scores})
