"""Texts to vectors, as sentence-transformers makes them."""

import asyncio
import base64
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from backends.base import Pair, PassBackend
from backends.sentence_modules import Chain
from gateway.rerank.frames import PairFramer
from gateway.rerank.windows import MAX_CHARACTERS_PER_TOKEN, too_many_characters
from schemas.embeddings import EmbeddingList, EmbeddingRequest
from schemas.errors import ContextLengthError, InvalidRequestError

_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


@dataclass(frozen=True)
class Embedder:
    backend: PassBackend[Pair, np.ndarray]
    framer: PairFramer
    chain: Chain

    async def embed(self, name: str, request: EmbeddingRequest) -> EmbeddingList:
        texts = await asyncio.to_thread(self._encode, request)
        vectors = await self.backend.run(texts)
        tokens = sum(len(text.ids) for text in texts)
        return await asyncio.to_thread(
            lambda: embedding_list(name, request, self._table(vectors, request), tokens)
        )

    def _encode(self, request: EmbeddingRequest) -> list[Pair]:
        frame = self.framer.alone(self._prompt(request))
        limit = request.length(self.backend.context_length)
        if (room := limit - len(frame)) < 1:
            field = "truncate_prompt_tokens" if limit < self.backend.context_length else None
            message = f"The model's own {len(frame)} tokens leave no room for a text in {limit}."
            raise InvalidRequestError(message, param=field)
        most = room * MAX_CHARACTERS_PER_TOKEN
        cuts = request.cuts or request.truncation
        pairs = []
        for at, text in enumerate(request.input):
            param = f"input[{at}]"
            if len(text) > most and not cuts:
                raise _too_long(too_many_characters(param, len(text), most), limit, param)
            (whole,) = frame.encode([request.clip(text, most)])
            if len(whole) > limit and not cuts:
                raise _too_long(f"{param} has {len(whole)} tokens", limit, param)
            length = frame.length(whole)
            size = min(length, room)
            pairs.append(frame.window(whole, length - size if request.keeps_end else 0, size))
            if not pairs[-1].ids:
                raise InvalidRequestError(f"`{param}` is empty.", param=param)
        return pairs

    def _prompt(self, request: EmbeddingRequest) -> str:
        prompts, kind, name = self.chain.prompts, request.input_type, request.prompt_name
        param = "input_type" if kind else "prompt_name"
        # A model with a prompt for only one type of input reads the other type bare.
        if kind and any(each in prompts for names in _PROMPT_NAMES.values() for each in names):
            prompt = next(filter(None, map(prompts.get, _PROMPT_NAMES[kind])), "")
        elif not kind and name is None:
            prompt = self.chain.default_prompt
        elif name is not None and name in prompts:
            prompt = prompts[name] or ""
        else:
            known = ", ".join(prompts) or "none"
            message = f"The model has no such prompt, so leave out `{param}`. It has: {known}."
            raise InvalidRequestError(message, param=param)
        if prompt and not self.chain.pools_prompt:
            message = "This model leaves its prompt out of the pooling, which is not supported."
            raise InvalidRequestError(message, param=param)
        return prompt

    def _table(self, vectors: Sequence[np.ndarray], request: EmbeddingRequest) -> np.ndarray:
        table = np.stack(vectors)[:, : self.chain.settings.get("truncate_dim")]
        if (wanted := request.dimensions or table.shape[1]) > table.shape[1]:
            message = f"This model's vectors have only {table.shape[1]} dimensions."
            raise InvalidRequestError(message, param="dimensions")
        if wanted < table.shape[1]:
            table = table[:, :wanted]
            if self.chain.find("Normalize"):
                table = table / np.linalg.norm(table, axis=1, keepdims=True).clip(1e-12)
        return table


def embedding_list(
    name: str, request: EmbeddingRequest, table: np.ndarray, tokens: int
) -> EmbeddingList:
    is_packed = request.encoding_format == "base64"
    rows = (
        base64.b64encode(row.astype("<f4").tobytes()).decode() if is_packed else row.tolist()
        for row in table
    )
    return {
        "object": "list",
        "model": name,
        "data": [
            {"object": "embedding", "index": at, "embedding": row} for at, row in enumerate(rows)
        ],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _too_long(cause: str, limit: int, param: str) -> ContextLengthError:
    return ContextLengthError(f"{cause}. Split it, or set `truncate` to cut it", limit, param=param)
