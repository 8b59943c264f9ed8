"""A model that is relayed to a pool of OpenAI-compatible servers."""

import asyncio
import base64
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any

import numpy as np

from backends.remote import openai
from backends.remote.discovery import Card
from backends.remote.link import Link
from backends.remote.pool import Pool
from backends.remote.routing import Route, route
from backends.sandbox import Sandbox
from gateway.chat.reply import Reply
from gateway.chat.turn import Delta
from gateway.constraints.compiler import ConstraintCompiler
from gateway.constraints.validation import check_schema
from gateway.embeddings import embedding_list
from gateway.relay.answer import RelayedAnswer
from gateway.relay.request import chat_body, embedding_body
from schemas.chat import ChatRequest
from schemas.embeddings import EmbeddingList, EmbeddingRequest
from schemas.errors import InvalidRequestError, NotHonouredError, ReplicaLostError
from schemas.generation import Usage

_CHAT = "/chat/completions"
# Enough of a conversation's start to tell it from others.
_ROUTED_CHARACTERS = 16_384


class Relay:
    def __init__(self, pool: Pool, sandbox: Sandbox) -> None:
        self.backend = pool
        self.checks = ConstraintCompiler(sandbox)
        # Ollama reads only this name, and OpenAI's reasoning models refuse it.
        self.limit_name = "max_tokens"

    async def chat(self, request: ChatRequest) -> Reply:
        body = chat_body(request)
        schemas = [("tools", function.parameters) for function in request.callable_functions]
        if (constraint := request.constraint) and constraint.kind == "schema":
            schemas.append((constraint.param, constraint.source))
        for param, schema in schemas:  # Otherwise no answer could be checked.
            await self.checks.written(check_schema, schema, param)
        await self.backend.require_one()
        return _RelayedReply(self, request, body)

    async def embed(self, name: str, request: EmbeddingRequest) -> EmbeddingList:
        body = embedding_body(request)

        async def ask(link: Link, card: Card) -> EmbeddingList:
            reply = await openai.post(link, card, "/embeddings", body)
            return await asyncio.to_thread(_embeddings, name, request, reply)

        return await self.backend.call(ask, Route())


class _RelayedReply(Reply):
    def __init__(self, relay: Relay, request: ChatRequest, body: Mapping[str, Any]) -> None:
        self.count = request.n
        self._relay, self._request, self._body = relay, request, body
        self._usage: Mapping[str, Any] = {}

    def usage(self) -> Usage:
        def figure(group: str, name: str) -> int:
            return (self._usage.get(group) or {}).get(name) or 0

        read, written = (
            self._usage.get(f"{each}_tokens") or 0 for each in ("prompt", "completion")
        )
        # The upstream's cache is shared by all our keys, so its hits would tell of their prompts.
        is_shared = self._relay.backend.has_tenants
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": self._usage.get("total_tokens") or read + written,
            "prompt_tokens_details": {
                "cached_tokens": 0
                if is_shared
                else figure("prompt_tokens_details", "cached_tokens")
            },
            "completion_tokens_details": {
                "reasoning_tokens": figure("completion_tokens_details", "reasoning_tokens")
            },
        }

    def stream(self) -> AsyncGenerator[Delta]:
        pool, way = self._relay.backend, Route()
        if len(pool.replicas) > 1:
            way = route("".join(each.text for each in self._request.messages)[:_ROUTED_CHARACTERS])
        return pool.stream(self._deltas, way)

    async def _deltas(self, link: Link, card: Card) -> AsyncGenerator[Delta]:
        answers = [RelayedAnswer(at, self._request, self._relay.checks) for at in range(self.count)]
        async with aclosing(self._events(link, card)) as events:
            async for event in events:
                self._usage = event.get("usage") or self._usage
                for choice in event.get("choices") or ():
                    for delta in await answers[choice.get("index") or 0].read(choice):
                        yield delta
        if not answers[0].has_ended:
            raise ReplicaLostError("The upstream's stream ended before the reply did.")
        if not all(answer.has_ended for answer in answers):
            raise NotHonouredError("n", "it sent fewer replies")

    async def _events(self, link: Link, card: Card) -> AsyncGenerator[Any]:
        for name in dict.fromkeys((self._relay.limit_name, "max_completion_tokens")):
            body = {name if key == "max_tokens" else key: v for key, v in self._body.items()}
            try:
                if self._request.stream:
                    async with aclosing(openai.events(link, card, _CHAT, body)) as events:
                        async for event in events:
                            yield event
                else:
                    yield await openai.post(link, card, _CHAT, body)
            except InvalidRequestError as error:
                if "max_tokens" not in body or not _asks_for_new_name(str(error)):
                    raise
            else:
                self._relay.limit_name = name
                return


def _asks_for_new_name(message: str) -> bool:
    return "max_completion_tokens" in message and "supported" in message


def _embeddings(name: str, request: EmbeddingRequest, reply: Mapping[str, Any]) -> EmbeddingList:
    """Some servers ignore the format that they are asked for."""
    given = {entry.get("index", at): entry["embedding"] for at, entry in enumerate(reply["data"])}
    read = partial(np.frombuffer, dtype="<f4")
    table = np.stack(
        [
            read(base64.b64decode(each)) if isinstance(each, str) else np.array(each, "<f4")
            for each in map(given.__getitem__, range(len(request.input)))
        ]
    )
    if request.dimensions not in (None, table.shape[1]):
        raise NotHonouredError("dimensions", f"it sent {table.shape[1]}")
    tokens = (reply.get("usage") or {}).get("prompt_tokens") or 0
    return embedding_list(name, request, table, tokens)
