"""The local engine behind the language-model seam."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from typing import Self

from backends.base import Branch, BranchScores, CacheUse, Generation, Grammar, TokenStream
from backends.grammar_compiler import GrammarCompiler
from backends.local.engine import LanguageEngine
from backends.local.jobs import Decoding, Job, Scoring
from backends.local.worker import Mailbox, StepLoop, Worker
from backends.sandbox import Sandbox
from backends.vocabulary import Vocabulary, shared_length
from schemas.errors import InvalidRequestError

Family = dict[tuple[int, ...], Scoring]
"""A branch's jobs, by the stem of their continuations."""


class LocalLanguageModel:
    def __init__(
        self,
        worker: Worker,
        vocabulary: Vocabulary,
        sandbox: Sandbox,
        context_length: int,
        *,
        takes_images: bool = False,
    ) -> None:
        """It serves once `start` has given it an engine."""
        self.context_length, self.takes_images = context_length, takes_images
        self.jumps_forward = True
        self.worker, self._sandbox = worker, sandbox
        self._grammars = GrammarCompiler(vocabulary, sandbox)

    def start(self, engine: LanguageEngine, image_engine: LanguageEngine | None = None) -> Self:
        """Prompts with images have an engine of their own, so that text keeps its fast path."""
        self.engine = engine
        self.context_length = min(self.context_length, engine.runner.capacity)
        self._loop: StepLoop[Job] = StepLoop(engine, self.worker)
        self._image_loop: StepLoop[Job] | None = (
            StepLoop(image_engine, self.worker) if image_engine else None
        )
        return self

    async def prepare(self, grammar: Grammar) -> None:
        await self._sandbox.offload(self._grammars.mask, grammar)

    async def check(self, generation: Generation) -> None:
        """This engine honours every field."""

    async def generate(self, generation: Generation) -> TokenStream:
        job = Decoding(generation, Mailbox())
        if (grammar := generation.grammar) is not None:
            await self._sandbox.offload(
                lambda: job.constrain(self._grammars.mask(grammar), jumps=self.jumps_forward)
            )
        return self._stream(job)

    async def _stream(self, job: Decoding) -> TokenStream:
        if job.is_done:  # The grammar allows only one reply.
            yield job.take_chunk()
            return
        # Work starts at the first read, so a stream that is never read holds nothing.
        with self._loop_for(job).running([job], job.mailbox):
            while True:
                chunk = await job.mailbox.receive()
                yield chunk
                if chunk.finish_reason:
                    return

    async def score(self, branches: Sequence[Branch], cache_scope: str = "") -> list[BranchScores]:
        done: Mailbox[None] = Mailbox()
        families = [_family(branch, cache_scope, done) for branch in branches]
        jobs = [job for family in families for job in family.values()]
        trunk = _trunk(branches, cache_scope, done)
        jobs = [*trunk, *jobs]
        with ExitStack() as running:
            for loop, its_jobs in groupby(jobs, self._loop_for):
                running.enter_context(loop.running(list(its_jobs), done))
            for _ in jobs:
                await done.receive()
        scores = list(map(_scores, branches, families))
        if trunk:  # It computed the first branch's start, which then looks cached.
            scores[0] = replace(
                scores[0], cached_tokens=min(scores[0].cached_tokens, trunk[0].cached_tokens or 0)
            )
        return scores

    def _loop_for(self, job: Job) -> StepLoop[Job]:
        if job.images is None:
            return self._loop
        if self._image_loop is None:
            raise InvalidRequestError("This model takes no images.")
        return self._image_loop

    def cache_use(self) -> CacheUse:
        return self.engine.scheduler.cache.use

    async def is_healthy(self) -> bool:
        return not any(loop and loop.stopped for loop in (self._loop, self._image_loop))

    def close(self) -> None:
        for loop in filter(None, (self._loop, self._image_loop)):
            loop.close()


def _family(branch: Branch, scope: str, done: Mailbox[None]) -> Family:
    family: Family = {}
    for *tokens, ending in branch.continuations:
        if (stem := tuple(tokens)) not in family:
            family[stem] = Scoring(branch, stem, scope, done)
        family[stem].endings.append(ending)
    return family


def _trunk(branches: Sequence[Branch], scope: str, done: Mailbox[None]) -> list[Scoring]:
    """A job whose first read follows what all the branches share.

    A runner that can't rewind keeps its cache just before a first read. Without this job it would
    learn of the fork only from branches that happen to run in the same step.
    """
    if len(branches) < 2:
        return []
    shared = shared_length([branch.context for branch in branches])
    first = branches[0]
    if shared < (first.images.length if first.images else 1):
        return []
    job = Scoring(replace(first, context=first.context[: shared + 1]), (), scope, done)
    job.endings.append(0)
    return [job]


def _scores(branch: Branch, family: Family) -> BranchScores:
    logprobs = [
        [read[token] for read, token in zip(family[tuple(each[:-1])].logprobs, each, strict=True)]
        for each in branch.continuations
    ]
    return BranchScores(logprobs, next(iter(family.values())).cached_tokens or 0)
