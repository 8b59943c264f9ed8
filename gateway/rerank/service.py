"""Scores each document against the query. A document's score is that of its best window."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice

from backends.base import Backend, Pair
from gateway.rerank.advice import CUT_QUERY, advised
from gateway.rerank.families import Family, Judge
from gateway.rerank.windows import MAX_CHARACTERS_PER_TOKEN, Windows, too_many_characters
from schemas.errors import ContextLengthError, InvalidRequestError
from schemas.rerank import RerankRequest


@dataclass(frozen=True)
class Scores:
    margins: list[float]
    tokens: int


@dataclass(frozen=True)
class Reranker:
    family: Family

    @property
    def backend(self) -> Backend:
        return self.family.backend

    async def score(
        self,
        request: RerankRequest,
        texts: Sequence[str],
        names: Sequence[str],
        query_name: str = "query",
    ) -> Scores:
        """The names are what an error calls each text."""
        if request.instruction and not self.family.takes_instruction:
            message = "This model was not trained with instructions, so it can't follow one."
            raise InvalidRequestError(message, param="instruction")
        judge, documents = await asyncio.to_thread(self._prepare, request, texts, names, query_name)
        windows = list(chain.from_iterable(documents))
        margins = iter(await judge.margins(windows))
        tokens = sum(len(window.ids) + judge.query_tokens for window in windows)
        return Scores([max(islice(margins, len(own))) for own in documents], tokens)

    def _prepare(
        self, request: RerankRequest, texts: Sequence[str], names: Sequence[str], query_name: str
    ) -> tuple[Judge, list[list[Pair]]]:
        query, length, framer = request.query, self.backend.context_length, self.family.framer
        if most := request.query_max_length:
            query = request.clip(query, most * MAX_CHARACTERS_PER_TOKEN)
        limit = length * MAX_CHARACTERS_PER_TOKEN
        if len(query) > limit:
            cause = too_many_characters(query_name, len(query), limit)
            cause = advised(cause, CUT_QUERY, query_name)
            raise ContextLengthError(cause, length, param=query_name)
        if len(request.instruction) > limit:
            cause = too_many_characters("instruction", len(request.instruction), limit)
            raise ContextLengthError(cause, length, param="instruction")
        if most:
            query = framer.tokenizer.cut(query, most, keeps_end=request.keeps_end)
        judge = self.family.judge(query, request)
        return judge, Windows(judge, request, query_name).split(texts, names)
