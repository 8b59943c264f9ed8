"""Log-probabilities under states that say nothing. They serve every state, so they are kept."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from cachetools import LRUCache

from gateway.decisions.asking import Asker, Query
from gateway.decisions.readouts.base import Situation

_KEPT_OPTIONS = 2**16


class Priors:
    def __init__(self, asker: Asker) -> None:
        self._asker = asker
        self._kept: LRUCache[bytes, float] = LRUCache(_KEPT_OPTIONS)

    async def logprobs(
        self, asked: Sequence[tuple[str, Query]], situation: Situation
    ) -> list[list[float]]:
        """Those of each query's continuations, under the state beside it."""
        scope = situation.cache_scope
        keys = await asyncio.to_thread(list, (_keys(scope, *each) for each in asked))
        known = {key: self._kept[key] for own in keys for key in own if key in self._kept}
        lacking: defaultdict[str, list[tuple[Query, list[bytes]]]] = defaultdict(list)
        for (state, query), own in zip(asked, keys, strict=True):
            pairs = zip(own, query.continuations, strict=True)
            if new := {key: tokens for key, tokens in pairs if key not in known}:
                lacking[state].append((replace(query, continuations=[*new.values()]), [*new]))
        for state, work in lacking.items():
            queries, new_keys = zip(*work, strict=True)
            empty = Situation(state, cache_scope=scope, param=situation.param)
            readings = await self._asker.ask(empty, queries)
            for own, reading in zip(new_keys, readings, strict=True):
                known.update(zip(own, reading.logits, strict=True))
        self._kept.update(known)
        return [[known[key] for key in own] for own in keys]


def _keys(scope: str, state: str, query: Query) -> list[bytes]:
    """Digests, so that an entry is small however long its question is."""
    prompt = hashlib.sha256(repr((scope, state, query.text, query.opening)).encode()).digest()
    return [hashlib.sha256(prompt + repr(each).encode()).digest() for each in query.continuations]
