"""Scores each document against the query and ranks them."""

import asyncio
import math
import uuid
from dataclasses import dataclass

from backends.base import CrossEncoderBackend
from gateway.rerank.pairs import PairEncoder
from schemas.rerank import Ranking, RerankRequest, RerankResult


@dataclass(frozen=True)
class Reranker:
    backend: CrossEncoderBackend
    pairs: PairEncoder


async def rerank(model: Reranker, name: str, request: RerankRequest) -> Ranking:
    texts = [each if isinstance(each, str) else each.text for each in request.documents]
    pairs = await asyncio.to_thread(model.pairs.encode, request.query, texts)
    margins = await model.backend.run(pairs)
    # By margin, since large margins all round to a score of 1. Ties keep the caller's order.
    order = sorted(range(len(texts)), key=lambda index: -margins[index])
    results = []
    for index in order[: request.top_n] if request.top_n > 0 else order:
        result: RerankResult = {"index": index, "relevance_score": _sigmoid(margins[index])}
        if request.return_margin:
            result["margin"] = margins[index]
        if request.return_documents:
            result["document"] = {"text": texts[index]}
        results.append(result)
    return {
        "id": f"rerank-{uuid.uuid4().hex}",
        "model": name,
        "results": results,
        "usage": {"total_tokens": sum(len(pair.ids) for pair in pairs)},
    }


def _sigmoid(margin: float) -> float:
    odds = math.exp(-abs(margin))
    return (1 if margin >= 0 else odds) / (1 + odds)
