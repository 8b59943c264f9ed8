"""A rerank request in any client's shape, answered in the shape that the client reads."""

import asyncio
import math
import uuid
from collections.abc import Sequence
from typing import Any

from backends.tickets import current_ticket
from gateway.rerank.service import Reranker
from schemas.rerank import Ranking, RerankRequest, TeiResult
from schemas.wire import as_text


async def rerank(
    model: Reranker, name: str, request: RerankRequest, *, with_data: bool = False
) -> Ranking | list[TeiResult]:
    """Voyage's requests can look like any other's, so its route always gets `data` too."""
    field, documents = (
        ("texts", request.texts) if request.is_tei else ("documents", request.documents)
    )
    texts = await asyncio.to_thread(list, (_text(each, request.rank_fields) for each in documents))
    scores = await model.score(request, texts, [f"{field}[{at}]" for at in range(len(texts))])
    current_ticket().prompt_tokens += scores.tokens
    margins = scores.margins
    # By margin, since large margins all round to a score of 1. Ties keep the caller's order.
    order = sorted(range(len(texts)), key=lambda at: -margins[at])
    order = order[: request.top_n] if request.top_n > 0 else order

    def results(score_key: str, document_key: str, shown: Sequence[Any]) -> list[Any]:
        return [
            {"index": at, score_key: margins[at] if request.raw_scores else sigmoid(margins[at])}
            | ({"margin": margins[at]} if request.return_margin else {})
            | ({document_key: shown[at]} if request.return_documents else {})
            for at in order
        ]

    if request.is_tei:
        return results("score", "text", texts)
    objects = [{"text": each} if isinstance(each, str) else each for each in documents]
    ranking: Ranking = {
        "id": f"rerank-{uuid.uuid4().hex}",
        "model": name,
        "results": results("relevance_score", "document", objects),
        "usage": {"prompt_tokens": scores.tokens, "total_tokens": scores.tokens},
    }
    if with_data:
        ranking["data"] = results("relevance_score", "document", texts)
    return ranking


def _text(document: dict[str, Any] | str, fields: Sequence[str]) -> str:
    if isinstance(document, str):
        return document
    values = {name: as_text(document[name]) for name in fields if document.get(name) is not None}
    return values[fields[0]] if len(fields) == 1 else "\n".join(map(": ".join, values.items()))


def sigmoid(margin: float) -> float:
    odds = math.exp(-abs(margin))
    return (1 if margin >= 0 else odds) / (1 + odds)
