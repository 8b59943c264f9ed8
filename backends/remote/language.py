"""A pool of engines behind the language-model seam."""

import asyncio
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace

from cachetools import LRUCache

from backends.base import Branch, BranchScores, Generation, Grammar, TokenStream
from backends.grammar_compiler import GrammarCompiler
from backends.remote.adapter import Adapter
from backends.remote.discovery import Card
from backends.remote.follower import Follower
from backends.remote.link import Link
from backends.remote.model import RemoteModel, adapter
from backends.remote.pool import Pool
from backends.remote.routing import Route, route
from backends.remote.scoring import score_branches
from backends.remote.skipping import Outline, Skipper, can_skip, outline
from backends.sandbox import Sandbox
from backends.vocabulary import Vocabulary

_CHECKED_GRAMMARS = 4096
_OUTLINED_CHARACTERS = 2**21


class RemoteLanguageModel(RemoteModel):
    def __init__(
        self,
        pool: Pool,
        own_length: int,
        limit: int | None,
        vocabulary: Vocabulary,
        sandbox: Sandbox,
        *,
        jumps_forward: bool,
    ) -> None:
        super().__init__(pool, own_length, limit)
        self._vocabulary = vocabulary
        self._sandbox = sandbox
        self._jumps_forward = jumps_forward
        self._running = 0
        self._grammars = GrammarCompiler(vocabulary, sandbox)
        self._checked: LRUCache[bytes, None] = LRUCache(_CHECKED_GRAMMARS)
        self._outlines: LRUCache[Grammar, tuple[Outline | None, int]] = LRUCache(
            _OUTLINED_CHARACTERS, getsizeof=lambda entry: entry[1]
        )

    async def prepare(self, grammar: Grammar) -> None:
        # The sandbox goes first, so that no engine gets a grammar that is too costly.
        await self._sandbox.offload(self._grammars.mask, grammar)
        if (digest := hashlib.sha256(grammar.ebnf.encode()).digest()) not in self._checked:
            await self.pool.call(lambda *one: adapter(*one).check_grammar(grammar), Route())
            self._checked[digest] = None

    async def check(self, generation: Generation) -> None:
        await self.pool.require_one()
        self.adapters[0].check(generation)

    async def generate(self, generation: Generation) -> TokenStream:
        grammar = generation.grammar
        mask = await self._sandbox.offload(self._grammars.mask, grammar) if grammar else None
        scoped = replace(generation, cache_scope=_salt(generation.cache_scope))
        return self._stream(Follower(scoped, self._vocabulary, mask, await self._skipper(scoped)))

    async def _skipper(self, generation: Generation) -> Skipper | None:
        grammar = generation.grammar
        if not (grammar and self._jumps_forward and can_skip(generation)):
            return None
        if (outlined := await self._outline(grammar)) is None:
            return None
        await self.pool.require_one()
        return Skipper(outlined, self.adapters[0].skipping, self._vocabulary)

    async def _outline(self, grammar: Grammar) -> Outline | None:
        if (size := len(grammar.ebnf)) > _OUTLINED_CHARACTERS:
            return None
        if (entry := self._outlines.get(grammar)) is None:
            outlined = await asyncio.to_thread(outline, grammar, self._vocabulary)
            entry = self._outlines[grammar] = outlined, size
        return entry[0]

    async def _stream(self, follower: Follower) -> TokenStream:
        first = follower.generation
        opening = first.prompt[: len(first.prompt) - first.replied]
        way = route(opening, first.cache_scope, first.sampling.seed)

        def call(link: Link, card: Card) -> TokenStream:
            has_own_slot = self._running <= sum(each.slots for each in self.pool.cards)
            rest = follower.rest(card.context_length, has_own_slot=has_own_slot)
            return self._adapter(link, card).generate(rest, follower.pauses)

        if chunk := follower.start():
            yield chunk
            return
        with self._counted():
            while True:
                resumes = bool(first.replied or follower.tokens)
                async with aclosing(self.pool.stream(call, way, resumes=resumes)) as chunks:
                    async for given in chunks:
                        chunk = follower.read(given)
                        if chunk.tokens or chunk.finish_reason:
                            yield chunk
                        if chunk.finish_reason:
                            return
                        if follower.needs_new_call:
                            break

    async def score(self, branches: Sequence[Branch], cache_scope: str = "") -> list[BranchScores]:
        if not branches:
            return []
        salt = _salt(cache_scope)

        async def ask(link: Link, card: Card) -> list[BranchScores]:
            return await score_branches(self._adapter(link, card), branches, salt)

        with self._counted():
            return await self.pool.call(ask, route(branches[0].context, salt))

    @contextmanager
    def _counted(self) -> Iterator[None]:
        """Counts work that needs a slot, which a reply does between its calls too."""
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1

    def _adapter(self, link: Link, card: Card) -> Adapter:
        return adapter(link, card, self._vocabulary, self.pool.has_tenants)


def _salt(scope: str) -> str:
    """vLLM takes only short ones, and a scope may be a secret."""
    return scope and hashlib.sha256(scope.encode()).hexdigest()
