"""Runs the app until it is told to stop."""

import asyncio
import json
import logging
import resource
import shlex
import signal
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress
from types import FrameType
from typing import Any

import uvicorn

from backends.garbage import settled_heap
from gateway.chat.model import LanguageModel
from gateway.embeddings import Embedder
from gateway.http.app import create_app
from gateway.http.connections import IDLE_SECONDS, Connection
from gateway.http.listener import Listener
from gateway.registry import DecisionModel, Registry
from gateway.relay.service import Relay
from gateway.tasks import gather
from schemas.config import ServerOptions
from schemas.errors import OverloadedError, UnavailableError, UpstreamError

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 5


class Server(uvicorn.Server):
    def __init__(
        self, registry: Registry, options: ServerOptions, has_failed: Callable[[], bool] = bool
    ) -> None:
        """It shuts down once a backend `has_failed` for good."""
        config = uvicorn.Config(
            create_app(registry, options),
            http=Connection,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            log_config=None,
            access_log=False,
            timeout_keep_alive=IDLE_SECONDS,
        )
        super().__init__(config)
        self._registry, self._has_failed = registry, has_failed
        self._grace = options.shutdown_grace
        self._is_impatient = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # A pool watches its replicas from the first time that this loop asks after them.
        await gather(each.backend.is_healthy() for each in self._registry.models.values())
        await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._has_failed()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C ends the grace. Unlike uvicorn, we don't then die of the signal."""
        self._is_impatient |= self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if running := len(self.server_state.tasks):
            logger.info("Stopping. %d requests have %g s to finish.", running, self._grace)
        stopping = asyncio.create_task(super().shutdown(sockets))
        end = time.monotonic() + self._grace
        while not (stopping.done() or self._is_impatient) and time.monotonic() < end:
            await asyncio.wait([stopping], timeout=0.1)
        if not stopping.done():
            # Stopping the backends gives each late request an error, where uvicorn would cut it.
            self._registry.close()
            await asyncio.wait([stopping], timeout=_LAST_WORDS_SECONDS)
            for connection in list(self.server_state.connections):
                connection.transport.abort()
        await stopping


def serve(
    registry: Registry, listener: Listener, options: ServerOptions, has_failed: Callable[[], bool]
) -> None:
    """Returns when it is told to stop, and raises if a backend `has_failed`."""
    server = Server(registry, options, has_failed)
    asyncio.run(_probe_readouts(registry))
    _allow_many_sockets()
    for each in (signal.SIGINT, signal.SIGTERM):  # From the ready line on.
        signal.signal(each, server.handle_exit)
    listener.listen()
    names = ", ".join(registry.models)
    example = _example(registry, listener.url)
    if options.api_key:
        example += ' -H "Authorization: Bearer $LOGITGATE_API_KEY"'
    ready = f"Ready at {listener.url} with {names}. Open that for the playground, or try:"
    with settled_heap(), closing(registry):
        print(f"{ready}\n\n  {example}\n", flush=True)
        server.run([listener.socket])
    if has_failed():
        raise UnavailableError("A model's engine has stopped, and the log above has the cause.")


def _allow_many_sockets() -> None:
    """The usual 1,024 are used up by 500 relayed streams."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # macOS reports a ceiling that it doesn't allow.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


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
