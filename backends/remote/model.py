"""The adapter for each kind of engine, and what every model on a pool has."""

from collections.abc import Mapping

from backends.remote.adapter import Adapter
from backends.remote.discovery import Card
from backends.remote.link import Link
from backends.remote.llama_cpp import LlamaCpp
from backends.remote.pool import Pool
from backends.remote.sglang import Sglang
from backends.remote.vllm import Vllm
from backends.vocabulary import NO_TOKENS, Vocabulary
from schemas.errors import BrokenOffError

_ADAPTERS: Mapping[str, type[Adapter]] = {"vllm": Vllm, "sglang": Sglang, "llama.cpp": LlamaCpp}


def adapter(
    link: Link, card: Card, vocabulary: Vocabulary = NO_TOKENS, has_tenants: bool = False
) -> Adapter:
    if card.kind not in _ADAPTERS:  # It was down at start. A second try goes to the relay.
        raise BrokenOffError("The upstream has turned out to take no tokens.")
    return _ADAPTERS[card.kind](link, card, vocabulary, has_tenants)


class RemoteModel:
    def __init__(self, pool: Pool, own_length: int, limit: int | None) -> None:
        """`own_length` is the checkpoint's context, which stands until an engine tells its own."""
        self.pool = pool
        self._length = own_length
        self._limit = limit

    @property
    def adapters(self) -> list[Adapter]:
        up = ((each.link, each.card) for each in self.pool.replicas if each.card)
        return [adapter(*each, has_tenants=self.pool.has_tenants) for each in up]

    @property
    def context_length(self) -> int:
        if self.pool.kind in _ADAPTERS:
            self._length = self.pool.context_length or self._length
        return min(self._length, self._limit or self._length)

    def replicas_up(self) -> list[bool]:
        return self.pool.replicas_up()

    async def is_healthy(self) -> bool:
        return await self.pool.is_healthy()

    def close(self) -> None:
        self.pool.close()
