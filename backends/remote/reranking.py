"""A classifier on a pool of engines. Their rerank routes take text, so windows are decoded."""

import asyncio
import math
import re
from collections.abc import Sequence
from functools import partial
from itertools import groupby

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from backends.base import Pair
from backends.remote.discovery import Card
from backends.remote.link import Link
from backends.remote.model import RemoteModel, adapter
from backends.remote.pool import Pool
from backends.remote.routing import Route
from backends.remote.workers import bounded_map
from schemas.errors import UpstreamError

# A large request goes in parts, which spreads it over replicas and lets small ones in between.
_PART = 64


class RemoteClassifier(RemoteModel):
    def __init__(self, pool: Pool, length: int, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(pool, length, length)
        self._tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._markers = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        spellings = set(tokenizer.all_special_tokens) - {tokenizer.unk_token}
        self._marker_start = re.compile(f"(?={'|'.join(map(re.escape, spellings))}).")

    async def run(self, items: Sequence[Pair]) -> list[float]:
        """The items share a query."""

        async def score(part: Sequence[Pair]) -> list[float]:
            texts = await asyncio.to_thread(list, map(self._texts, part))
            return await self.pool.call(partial(_margins, texts), Route())

        parts = [items[start : start + _PART] for start in range(0, len(items), _PART)]
        scored = await bounded_map(score, parts, 2 * len(self.pool.replicas))
        return [margin for margins in scored for margin in margins]

    def _texts(self, pair: Pair) -> tuple[str, str]:
        runs = groupby(pair.ids, self._markers.__contains__)
        parts = (list(run) for is_marker, run in runs if not is_marker)
        has_query = not self._markers.issuperset(pair.ids[:2])
        query, document = next(parts, []) if has_query else [], next(parts, [])
        # A window that starts in mid-word can take more tokens as text. Windows overlap.
        while True:
            texts = self._decode(query), self._decode(document).removeprefix("##")
            if not document or len(self._tokenizer.encode(*texts)) <= self.context_length:
                return texts
            document = document[1:]

    def _decode(self, tokens: list[int]) -> str:
        """An engine would take the text of a control token for that token."""
        text = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return self._marker_start.sub(r"\g<0> ", text)


async def _margins(texts: Sequence[tuple[str, str]], link: Link, card: Card) -> list[float]:
    # Engines refuse an empty text.
    query, documents = texts[0][0] or " ", [document or " " for _, document in texts]
    margins = await adapter(link, card).rerank(query, documents)
    if not all(map(math.isfinite, margins)):
        raise UpstreamError("The upstream's scores are not finite.")
    return margins
