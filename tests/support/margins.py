"""Asks a loaded reranker as its route does."""

from gateway.rerank.dialects import rerank
from gateway.rerank.service import Reranker
from schemas.rerank import RerankRequest


async def margins(registry, query, documents, **fields):
    name, model = registry.pick(Reranker, None)
    request = RerankRequest(query=query, documents=documents, return_margin=True, **fields)
    results = (await rerank(model, name, request))["results"]
    return [result["margin"] for result in sorted(results, key=lambda result: result["index"])]
