"""A pool of engines behind the language-model seam."""

import hashlib
from collections.abc import Sequence
from contextlib import aclosing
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
from backends.sandbox import Sandbox
from backends.vocabulary import Vocabulary

_CHECKED_GRAMMARS = 4096


class RemoteLanguageModel(RemoteModel):
    def __init__(
        self,
        pool: Pool,
        own_length: int,
        limit: int | None,
        vocabulary: Vocabulary,
        sandbox: Sandbox,
    ) -> None:
        super().__init__(pool, own_length, limit)
        self._vocabulary = vocabulary
        self._sandbox = sandbox
        self._grammars = GrammarCompiler(vocabulary, sandbox)
        self._checked: LRUCache[bytes, None] = LRUCache(_CHECKED_GRAMMARS)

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
        return self._stream(Follower(scoped, self._vocabulary, mask))

    async def _stream(self, follower: Follower) -> TokenStream:
        first = follower.generation
        opening = first.prompt[: len(first.prompt) - first.replied]
        way = route(opening, first.cache_scope, first.sampling.seed)

        def call(link: Link, card: Card) -> TokenStream:
            engine = self._adapter(link, card)
            return engine.generate(follower.rest(engine.context_length))

        if chunk := follower.determined():
            yield chunk
            return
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

        return await self.pool.call(ask, route(branches[0].context, salt))

    def _adapter(self, link: Link, card: Card) -> Adapter:
        return adapter(link, card, self._vocabulary, self.pool.has_tenants)


def _salt(scope: str) -> str:
    """vLLM takes only short ones, and a scope may be a secret."""
    return scope and hashlib.sha256(scope.encode()).hexdigest()
