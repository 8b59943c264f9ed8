"""Runs the app until it is told to stop."""

import asyncio
import gc
import json
import logging
import shlex
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import uvicorn

from gateway.chat.model import LanguageModel
from gateway.embeddings import Embedder
from gateway.http.app import create_app
from gateway.http.listener import Listener
from gateway.registry import DecisionModel, Registry
from gateway.relay.service import Relay
from schemas.errors import OverloadedError, UnavailableError, UpstreamError

logger = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 30
_LAST_WORDS_SECONDS = 5
# Longer than clients keep idle connections, so that none is closed just as it is reused.
_KEEP_ALIVE_SECONDS = 75


class Server(uvicorn.Server):
    def __init__(self, registry: Registry, keys: Sequence[str] = ()) -> None:
        config = uvicorn.Config(
            create_app(registry, keys),
            log_level="warning",
            timeout_graceful_shutdown=SHUTDOWN_SECONDS + _LAST_WORDS_SECONDS,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._registry = registry

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Stopping the backends gives each late request an error, where uvicorn would just cut it.
        asyncio.get_running_loop().call_later(SHUTDOWN_SECONDS, self._registry.close)
        await super().shutdown(sockets)


def serve(registry: Registry, listener: Listener, keys: Sequence[str]) -> None:
    server = Server(registry, keys)
    asyncio.run(_probe_readouts(registry))
    # Loading leaves millions of objects, and each full collection over them would stall streams.
    gc.collect()
    gc.freeze()
    listener.listen()
    names = ", ".join(registry.models)
    example = _example(registry, listener.url)
    if keys:
        example += ' -H "Authorization: Bearer $KEY"'
    print(f"Ready at {listener.url} with {names}. Try:\n\n  {example}\n", flush=True)
    try:
        server.run([listener.socket])
    finally:
        registry.close()


async def _probe_readouts(registry: Registry) -> None:
    for name, decider in registry.deciders.items():
        if len(decider.readouts) > 1:
            # With its upstream down, a model is probed by its first decision.
            with suppress(UnavailableError, UpstreamError, OverloadedError):
                logger.info("%s decides by %s", name, await decider.default_readout())


def _example(registry: Registry, url: str) -> str:
    name, model = next(iter(registry.models.items()))
    body: dict[str, Any] = {"model": name}
    if isinstance(model, DecisionModel):
        route = "systemone"
        question = {"type": "noul", "instructions": "Is the customer asking for a refund?"}
        body |= {"state": "I want my money back.", "questions": {"refund": question}}
    elif isinstance(model, Embedder):
        route = "embeddings"
        body |= {"input": "Hello!"}
    elif not isinstance(model, LanguageModel | Relay):
        route = "rerank"
        body |= {"query": "What is the capital of France?", "documents": ["Rome", "Paris"]}
    elif isinstance(model, Relay) or model.prompter.has_template:
        route = "chat/completions"
        body |= {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}
    else:
        route = "completions"
        body |= {"prompt": "Once upon a time", "max_tokens": 32}
    header = "Content-Type: application/json"
    return shlex.join(["curl", f"{url}/v1/{route}", "-H", header, "-d", json.dumps(body)])
