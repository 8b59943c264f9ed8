"""A reply under a loose grammar: tokens wait until they are checked, and faults are drawn again."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import pairwise

from backends.base import Branch, Chunk, Generation, Grammar, Token, TokenStream
from gateway.chat.demands import for_tenant
from gateway.chat.model import LanguageModel
from gateway.constraints.detours import Step, closing_grammar, likeliest_detour
from gateway.constraints.guard import Fault, Guard, GuardedGrammar
from schemas.errors import UnsatisfiedError

MAX_REDRAWS_AT_ONE_PLACE, MAX_REDRAWS = 12, 64
# A model that repeats itself more often than this in one container has nothing more to put there.
_MOST_REPEATS = 2


class Redrawing:
    """Its stream is one that a backend could have given under an exact grammar."""

    def __init__(
        self, model: LanguageModel, generation: Generation, grammar: GuardedGrammar
    ) -> None:
        self._model, self._first, self._grammar = model, generation, grammar
        self._tokens: list[Token] = []
        self._text = b""
        self._ends = [0]
        """For each count of tokens, how many bytes they spell."""
        self._sent = 0
        self._banned: set[bytes] = set()
        """Starts of the reply that have led to a fault."""
        self._redraws: Counter[int] = Counter()
        self._repeats: Counter[int] = Counter()

    async def stream(self, attempt: TokenStream) -> TokenStream:
        """Takes over the backend's stream for the generation."""
        cached, guard = 0, Guard(self._grammar.checks, self._model.constraints.run)
        while True:
            async with aclosing(attempt):
                async for chunk in attempt:
                    cached = cached if self._redraws else chunk.cached_tokens
                    self._extend(chunk.tokens)
                    if fault := await guard.read(self._text, is_last=chunk.finish_reason == "stop"):
                        break
                    count = len(self._tokens) if chunk.finish_reason else self._count(guard.settled)
                    if count > self._sent or chunk.finish_reason:
                        tokens, self._sent = self._tokens[self._sent : count], count
                        yield Chunk(tokens, cached, chunk.finish_reason)
                else:
                    return
            generation = await self._after(fault)
            guard.rewind(len(self._text))
            await self._model.backend.check(generation)
            attempt = await self._model.backend.generate(generation)

    def _extend(self, tokens: Sequence[Token]) -> None:
        for token in tokens:
            if token.id not in self._first.stop_tokens:
                self._text += self._model.vocabulary.text(token.id)
            self._tokens.append(token)
            self._ends.append(len(self._text))

    def _count(self, offset: int) -> int:
        """The most tokens that end by the offset and between characters, or else those sent."""
        count = bisect_right(self._ends, offset) - 1
        while count > self._sent and self._is_inside_character(count):
            count -= 1
        return max(count, self._sent)

    def _is_inside_character(self, count: int) -> bool:
        end = self._ends[count]
        return end < len(self._text) and self._text[end] & 0xC0 == 0x80

    async def _after(self, fault: Fault) -> Generation:
        """Takes the fault back. Returns the call that goes on from there."""
        self._redraws[fault.start] += 1
        way = None
        if self._redraws[fault.start] <= MAX_REDRAWS_AT_ONE_PLACE:
            if fault.container is not None:
                self._repeats[fault.container] += 1
            is_over = fault.container is None or self._repeats[fault.container] > _MOST_REPEATS
            way = (is_over and await self._close(fault)) or await self._detour(fault)
            way = way or await self._close(fault)
        if way is None or self._redraws.total() > MAX_REDRAWS:
            raise UnsatisfiedError(f"The model could not write a valid value: {fault.message}")
        count, ebnf = way
        del self._tokens[count:], self._ends[count + 1 :]
        self._text = self._text[: self._ends[-1]]
        return replace(
            self._first,
            prompt=self._context(count),
            replied=self._first.replied + count,
            max_tokens=self._first.max_tokens - count,
            grammar=for_tenant(Grammar(ebnf)),
        )

    def _context(self, count: int) -> list[int]:
        return [*self._first.prompt, *(token.id for token in self._tokens[:count])]

    async def _close(self, fault: Fault) -> tuple[int, str] | None:
        if fault.closing is None:
            return None
        offset, closer = fault.closing
        start = self._ends[count := self._count(offset)]
        if start > offset or self._text[:offset] + closer in self._banned:
            return None
        self._banned.add(self._text[:offset] + closer)  # If it fails, it is not tried again.
        texts = self._text[:start].decode(), (self._text[start:offset] + closer).decode()
        ebnf = await self._model.constraints.run(closing_grammar, self._grammar.ebnf, *texts)
        return (count, ebnf) if ebnf else None

    async def _detour(self, fault: Fault) -> tuple[int, str] | None:
        text, ends, first = self._text, self._ends, self._count(fault.start)
        # A number is only known to be whole from the character after it, which may then change.
        end = fault.end + (text[fault.end - 1 : fault.end].isdigit() and fault.end < len(text))
        counts = [first]
        for count in range(first + 1, len(ends)):
            if ends[counts[-1]] < min(end, ends[count]) and not self._is_inside_character(count):
                counts.append(count)
        if len(counts) < 2:
            return None
        tokens = [token.id for token in self._tokens[first : counts[-1]]]
        branch = Branch(self._context(first), [tokens], self._first.images)
        (scores,) = await self._model.backend.score([branch], self._first.cache_scope)
        steps = []
        for low, high in pairwise(counts):
            start = max(ends[low], fault.start)
            kept, own = text[ends[low] : start], text[start : min(ends[high], end)]
            logprob = sum(scores.logprobs[0][low - first : high - first])
            steps.append(Step(kept.decode(), own.decode(), logprob))

        before = text[: ends[first]]
        banned = [each[len(before) :].decode() for each in self._banned if each.startswith(before)]
        repeats = [steps[0].kept + each.decode() for each in fault.repeats]
        detour = await self._model.constraints.run(
            likeliest_detour, self._grammar.ebnf, before.decode(), steps, banned, repeats
        )
        if detour is None:
            return None
        step, start = steps[detour.index], ends[counts[detour.index]]
        self._banned.add(text[:start] + (step.kept + step.choice).encode())
        return counts[detour.index], detour.ebnf
