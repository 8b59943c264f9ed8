"""Running coroutines side by side."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Coroutine, Iterable
from typing import Any


async def gather[T](coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = list(map(group.create_task, coroutines))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__
    return [task.result() for task in tasks]


async def in_order[T](
    coroutines: Iterable[Coroutine[Any, Any, T]], at_once: int
) -> AsyncGenerator[T]:
    """Each result in turn, with a bounded number under way. Closing it cancels those."""
    running: deque[asyncio.Task[T]] = deque()
    try:
        for coroutine in coroutines:
            running.append(asyncio.create_task(coroutine))
            if len(running) == at_once:
                yield await running.popleft()
        while running:
            yield await running.popleft()
    finally:
        await cancel(*running)


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    """Returns once they have all ended, and drops their errors."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
