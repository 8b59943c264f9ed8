"""Many requests, a few at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence


async def bounded_map[Item, Result](
    work: Callable[[Item], Awaitable[Result]], items: Sequence[Item], at_once: int
) -> list[Result]:
    """Items start in order. The first failure cancels the rest."""
    queue = iter(enumerate(items))
    results: dict[int, Result] = {}

    async def take() -> None:
        for at, item in queue:
            results[at] = await work(item)

    workers = [asyncio.create_task(take()) for _ in items[:at_once]]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [results[at] for at in range(len(items))]
