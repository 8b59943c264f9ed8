"""A request's replies as one stream of deltas. A whole reply is that stream, collected."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from gateway.chat.answer import answer
from gateway.chat.plan import Plan
from gateway.chat.turn import Delta, Turn
from gateway.tasks import cancel
from schemas.generation import Usage


class Reply(ABC):
    count: int

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def stream(self) -> AsyncGenerator[Delta]:
        """Work starts at the first read, and closing the stream cancels it."""

    async def collect(self) -> list[Delta]:
        pieces: list[list[Delta]] = [[] for _ in range(self.count)]
        async with aclosing(self.stream()) as deltas:
            async for delta in deltas:
                pieces[delta.index].append(delta)
        return [
            Delta(
                index,
                text="".join(delta.text for delta in deltas),
                tokens=[token for delta in deltas for token in delta.tokens],
                reasoning="".join(delta.reasoning for delta in deltas),
                calls=[call for delta in deltas for call in delta.calls],
                finish_reason=deltas[-1].finish_reason,
                choice_logprobs=deltas[-1].choice_logprobs,
                refusal=deltas[-1].refusal,
                relayed_logprobs=[each for delta in deltas for each in delta.relayed_logprobs],
            )
            for index, deltas in enumerate(pieces)
        ]


class PlannedReply(Reply):
    def __init__(self, plans: Sequence[Plan], echoes: Sequence[str] = ()) -> None:
        self._plans = plans
        self._arrivals: asyncio.Queue[Delta | asyncio.Task[None]] = asyncio.Queue()
        places = [(plan, seed) for plan in plans for seed in plan.seeds]
        self._turns = [
            Turn(index, plan, seed, self._arrivals.put_nowait)
            for index, (plan, seed) in enumerate(places)
        ]
        self.count = len(self._turns)
        for index, text in enumerate(echoes):
            self._arrivals.put_nowait(Delta(index, text))

    def usage(self) -> Usage:
        read = sum(len(plan.generation.prompt) for plan in self._plans)
        written = sum(turn.produced for turn in self._turns)
        thought = sum(turn.reasoning_tokens for turn in self._turns)
        # The first answer to run computes a prompt for the rest, and it is counted once.
        cached: dict[Plan, int] = {}
        for turn in self._turns:
            if (count := turn.cached_tokens) is not None:
                cached[turn.plan] = min(count, cached.get(turn.plan, count))
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(cached.values())},
            "completion_tokens_details": {"reasoning_tokens": thought},
        }

    async def stream(self) -> AsyncGenerator[Delta]:
        tasks = [asyncio.create_task(answer(turn)) for turn in self._turns]
        for task in tasks:
            task.add_done_callback(self._arrivals.put_nowait)
        try:
            for _ in tasks:
                while isinstance(arrival := await self._arrivals.get(), Delta):
                    yield arrival
                arrival.result()
        finally:
            await cancel(*tasks)
