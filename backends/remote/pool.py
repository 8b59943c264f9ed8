"""A model's replicas: which are up, which one gets a request, and when another gets it again."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager

from backends.remote.discovery import Card, discover
from backends.remote.link import Link
from backends.remote.routing import Route, Traffic
from backends.tickets import current_ticket
from schemas.config import EngineKind, ModelSettings
from schemas.errors import (
    BrokenOffError,
    LogitgateError,
    NotHonouredError,
    OverloadedError,
    ReplicaLostError,
    SetupError,
    UnavailableError,
    UpstreamError,
)

logger = logging.getLogger(__name__)


CHECK_EVERY_SECONDS = 2.0
CHECK_SECONDS = 10.0
SILENT_SECONDS = 20.0
"""A replica that fails its check and sends nothing for this long has frozen."""
_WAIT_FOR_RETURN_SECONDS = 0.5
# A request that crashes an engine must not be passed round to every replica.
_ATTEMPTS = 3
# SGLang's /health generates a token.
_HEALTH_PATHS = {"vllm": "/health", "llama.cpp": "/health", "sglang": "/ready"}


class Replica:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.traffic = Traffic()
        self.card: Card | None = None
        """None while it is out of the pool."""
        self.fault: LogitgateError | None = None
        self.check: asyncio.Task[None] | None = None


class Pool:
    """It watches its replicas from whichever event loop uses it, until that loop ends."""

    def __init__(self, settings: ModelSettings, key: str | None, *, has_tenants: bool) -> None:
        self.settings = settings
        self.has_tenants = has_tenants
        """The gateway has several keys, so every request comes with a cache scope."""
        self.replicas = [Replica(Link(url, key)) for url in settings.upstream]
        self.kind: EngineKind | None = None
        """That of the first replica to answer."""
        self.verify: Callable[[Link, Card], Awaitable[None]] | None = None
        """Raises a SetupError if an engine has another model than ours."""
        self._watcher: asyncio.Task[None] | None = None
        self._is_closed = False

    @property
    def context_length(self) -> int | None:
        """The shortest context of the replicas that are up, as far as they tell."""
        return min(filter(None, (card.context_length for card in self.cards)), default=None)

    @property
    def cards(self) -> list[Card]:
        return [replica.card for replica in self.replicas if replica.card]

    def replicas_up(self) -> list[bool]:
        return [replica.card is not None for replica in self.replicas]

    async def meet(self) -> None:
        """Makes first contact with each replica, anew."""
        for replica in self.replicas:
            replica.card = None
        self._watch()
        await asyncio.wait(map(self._checking, self.replicas))

    async def is_healthy(self) -> bool:
        self._watch()
        if not self.cards and not self._is_closed:  # One may have just come back.
            checks = list(map(self._checking, self.replicas))
            await asyncio.wait(checks, timeout=_WAIT_FOR_RETURN_SECONDS)
        return bool(self.cards) and not self._is_closed

    async def require_one(self) -> None:
        if not await self.is_healthy():
            cause = next((str(each.fault) for each in self.replicas if each.fault), "")
            name = self.settings.names[0]
            raise UnavailableError(f"No upstream of `{name}` is available. {cause}".strip())

    async def call[T](self, work: Callable[[Link, Card], Awaitable[T]], way: Route) -> T:
        async def once(link: Link, card: Card) -> AsyncGenerator[T, None]:
            yield await work(link, card)

        (result,) = [each async for each in self.stream(once, way)]
        return result

    async def stream[T](
        self,
        work: Callable[[Link, Card], AsyncGenerator[T, None]],
        way: Route,
        *,
        resumes: bool = False,
    ) -> AsyncGenerator[T, None]:
        """Goes to another replica if one fails before its first item, and never after."""
        failures: dict[Replica, LogitgateError] = {}
        current_ticket().start()  # An upstream's own queue can't be seen from here.
        for _ in range(_ATTEMPTS):
            await self.require_one()
            # One that was lost has passed a check since, if it is up.
            able = [
                (replica, replica.card)
                for replica in self.replicas
                if replica.card and isinstance(failures.get(replica), ReplicaLostError | None)
            ]
            if not able:
                break
            replica, card = able[0]
            if len(self.replicas) > 1:
                replica, card = min(able, key=lambda one: one[0].traffic.cost(way, resumes=resumes))
                replica.traffic.record(way)
            has_started = False
            try:
                with self._using(replica):
                    async with aclosing(work(replica.link, card)) as items:
                        async for item in items:
                            has_started = True
                            yield item
                return
            except NotHonouredError:
                raise
            except (UpstreamError, OverloadedError) as error:
                if has_started:
                    raise BrokenOffError(f"The reply broke off. {error}") from error
                failures[replica] = last = error
        raise last

    def close(self) -> None:
        self._is_closed = True
        for replica in self.replicas:
            replica.link.abort()

    @contextmanager
    def _using(self, replica: Replica) -> Iterator[None]:
        if not replica.traffic.running:  # Silence counts only while something is asked.
            replica.link.heard_at = time.monotonic()
        replica.traffic.running += 1
        try:
            with _reading():
                yield
        except ReplicaLostError as error:
            self._eject(replica, error)
            raise
        finally:
            replica.traffic.running -= 1

    def _watch(self) -> None:
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._keep_checking())

    async def _keep_checking(self) -> None:
        try:
            while True:
                await asyncio.sleep(CHECK_EVERY_SECONDS)
                for replica in self.replicas:
                    self._checking(replica)
        finally:
            for replica in self.replicas:
                await replica.link.disconnect()

    def _checking(self, replica: Replica) -> asyncio.Task[None]:
        if replica.check is None or replica.check.done():
            replica.check = asyncio.create_task(self._check(replica))
        return replica.check

    async def _check(self, replica: Replica) -> None:
        link = replica.link
        try:
            with _reading():
                async with asyncio.timeout(CHECK_SECONDS):
                    if replica.card is None:
                        await self._admit(replica)
                    elif path := _HEALTH_PATHS.get(replica.card.kind):
                        await link.json(path)
                    elif replica.traffic.running or len(self.replicas) > 1:
                        # Otherwise nothing depends on the answer, and a hosted API is left alone.
                        await discover(link, self.settings)
        except OverloadedError:
            pass
        except LogitgateError as error:
            self._eject(replica, error)
        except TimeoutError:
            # A busy llama.cpp may have no thread left for the check, but its streams flow.
            is_frozen = time.monotonic() - link.heard_at > SILENT_SECONDS
            if is_frozen or not replica.card:
                self._eject(replica, ReplicaLostError("The upstream doesn't answer."))
            if is_frozen:
                link.abort()

    async def _admit(self, replica: Replica) -> None:
        card = await discover(replica.link, self.settings)
        if self.kind not in (None, card.kind):
            raise SetupError(f"it is {card.kind}, where the model's first upstream was {self.kind}")
        if path := _HEALTH_PATHS.get(card.kind):
            await replica.link.json(path)
            if self.verify:
                await self.verify(replica.link, card)
        if replica.fault or not self.kind:
            logger.info("%s is up: %s, with %s", replica.link.url, card.kind, card.model)
        self.kind, replica.card, replica.fault = card.kind, card, None

    def _eject(self, replica: Replica, fault: LogitgateError) -> None:
        if isinstance(fault, SetupError):
            fault = SetupError(f"The upstream doesn't fit: {replica.link.without_key(str(fault))}.")
        if type(fault) is not type(replica.fault):
            logger.warning("%s is down. %s", replica.link.url, fault)
        replica.card, replica.fault = None, fault
        replica.traffic.forget()


@contextmanager
def _reading() -> Iterator[None]:
    """Engines accept fields that they don't know, so a reply may lack what we asked for."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"no field {error}" if isinstance(error, KeyError) else type(error).__name__
        raise UpstreamError(
            f"The upstream's reply isn't what was asked for ({cause}). It may be too old."
        ) from error
