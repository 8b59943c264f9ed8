"""A reranker's view: how relevant each option is to the state."""

from collections.abc import Sequence

from gateway.decisions.questions import Question
from gateway.decisions.readouts.base import Reading, Situation
from gateway.rerank.service import Reranker
from schemas.rerank import RerankRequest


class Relevance:
    takes_images = False
    can_think = False
    is_trained = False

    def __init__(self, model: Reranker) -> None:
        self._model = model

    async def read(self, situation: Situation, questions: Sequence[Question]) -> list[Reading]:
        state = situation.text
        return [Reading(await self._logits(situation, state, question)) for question in questions]

    async def _logits(self, situation: Situation, state: str, question: Question) -> list[float]:
        param, options = question.param, [str(each).replace("_", " ") for each in question.options]
        if question.kind != "noul" or all(options):
            query = f"{state} {question.instructions}".strip()
            return await self._margins(situation, query, options, (situation.param, param))

        async def answers(query: str) -> float:
            if not query:
                return 0
            (margin,) = await self._margins(situation, query, [state], (param, situation.param))
            return margin

        # With no two descriptions to weigh, the question is a query that the state may answer.
        no, yes = options
        return [await answers(no), await answers(f"{question.instructions} {yes}".strip())]

    async def _margins(
        self, situation: Situation, query: str, documents: Sequence[str], names: tuple[str, str]
    ) -> list[float]:
        request = RerankRequest(
            query=query or "N/A", documents=[], cache_salt=situation.cache_scope
        )
        query_name, name = names
        scores = await self._model.score(request, documents, [name] * len(documents), query_name)
        situation.usage.input_tokens += scores.tokens
        return scores.margins
