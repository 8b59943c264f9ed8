"""A request's replies as one stream of deltas. A whole reply is that stream, collected."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from gateway.chat.answer import Answer, Delta
from schemas.generation import Usage

Deltas = AsyncGenerator[Delta, None]


@dataclass(frozen=True)
class PromptReplies:
    """One prompt, and the `n` answers to it."""

    tokens: Sequence[int]
    answers: Sequence[Answer]
    sources: Sequence[Deltas]

    @property
    def cached_tokens(self) -> int:
        # The first answer to run computes the prompt for the rest, and it is counted once.
        counts = (answer.cached_tokens for answer in self.answers)
        return min((count for count in counts if count is not None), default=0)


class Reply:
    def __init__(self, prompts: Sequence[PromptReplies], openings: Sequence[str] = ()) -> None:
        self._prompts = prompts
        self._openings = openings
        self.count = sum(len(prompt.answers) for prompt in prompts)

    def usage(self) -> Usage:
        read = sum(len(prompt.tokens) for prompt in self._prompts)
        written = sum(answer.token_count for prompt in self._prompts for answer in prompt.answers)
        cached = sum(prompt.cached_tokens for prompt in self._prompts)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    async def stream(self) -> Deltas:
        """Closing it cancels the backend's work."""
        for index, text in enumerate(self._openings):
            yield Delta(index, text)
        sources = [source for prompt in self._prompts for source in prompt.sources]
        async with aclosing(sources[0] if len(sources) == 1 else _merge(sources)) as deltas:
            async for delta in deltas:
                yield delta

    async def collect(self) -> list[Delta]:
        pieces: list[list[Delta]] = [[] for _ in range(self.count)]
        async with aclosing(self.stream()) as deltas:
            async for delta in deltas:
                pieces[delta.index].append(delta)
        return [
            Delta(
                index,
                "".join(delta.text for delta in deltas),
                [token for delta in deltas for token in delta.tokens],
                deltas[-1].finish_reason,
                deltas[-1].choice_logprobs,
            )
            for index, deltas in enumerate(pieces)
        ]


async def _merge(sources: Sequence[Deltas]) -> Deltas:
    arrivals: asyncio.Queue[Delta | asyncio.Task[None]] = asyncio.Queue()

    async def drain(source: Deltas) -> None:
        async with aclosing(source):
            async for delta in source:
                arrivals.put_nowait(delta)

    tasks = [asyncio.create_task(drain(source)) for source in sources]
    for task in tasks:
        task.add_done_callback(arrivals.put_nowait)
    try:
        for _ in tasks:
            while isinstance(arrival := await arrivals.get(), Delta):
                yield arrival
            arrival.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
