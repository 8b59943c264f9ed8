"""The local engine behind the language-model seam."""

from collections.abc import Sequence

from backends.base import Branch, BranchScores, Generation, Grammar, TokenStream
from backends.grammar_compiler import GrammarCompiler
from backends.local.engine import LanguageEngine
from backends.local.grammar import GrammarMask, TokenIndex
from backends.local.jobs import Decoding, Job, Scoring
from backends.local.worker import Mailbox, StepLoop, Worker
from backends.sandbox import Sandbox
from backends.vocabulary import Vocabulary


class LocalLanguageModel:
    def __init__(
        self,
        engine: LanguageEngine,
        worker: Worker,
        vocabulary: Vocabulary,
        sandbox: Sandbox,
        context_length: int,
    ) -> None:
        self.engine = engine
        self.context_length = context_length
        self.jumps_forward = True
        self._sandbox = sandbox
        self._grammars = GrammarCompiler(vocabulary, sandbox)
        self._index = TokenIndex(vocabulary)
        self._loop: StepLoop[Job] = StepLoop(engine, worker)

    async def prepare(self, grammar: Grammar) -> None:
        await self._sandbox.offload(self._mask, grammar)

    async def generate(self, generation: Generation) -> TokenStream:
        job = Decoding(generation, Mailbox())
        if (grammar := generation.grammar) is not None:
            await self._sandbox.offload(
                lambda: job.constrain(self._mask(grammar), jumps=self.jumps_forward)
            )
        return self._stream(job)

    def _mask(self, grammar: Grammar) -> GrammarMask:
        return GrammarMask(self._grammars.compile(grammar), self._index)

    async def _stream(self, job: Decoding) -> TokenStream:
        if job.is_done:  # The grammar allows only one reply.
            yield job.take_chunk()
            return
        # Work starts at the first read, so a stream that is never read holds nothing.
        with self._loop.running([job], job.mailbox):
            while True:
                chunk = await job.mailbox.receive()
                yield chunk
                if chunk.finish_reason:
                    return

    async def score(self, branches: Sequence[Branch], cache_scope: str = "") -> list[BranchScores]:
        done: Mailbox[None] = Mailbox()
        families = [
            [Scoring(branch.context, tokens, cache_scope, done) for tokens in branch.continuations]
            for branch in branches
        ]
        jobs = [job for family in families for job in family]
        with self._loop.running(jobs, done):
            for _ in jobs:
                await done.receive()
        return [
            BranchScores([job.logprobs for job in family], family[0].cached_tokens or 0)
            for family in families
        ]

    async def is_healthy(self) -> bool:
        return not self._loop.stopped

    def close(self) -> None:
        self._loop.close()
