"""Send a logitgate server mixed and faulty traffic, and check that it leaks nothing."""

import argparse
import asyncio
import time
from contextlib import aclosing
from statistics import median

from gateway.bench.client import Target
from gateway.bench.soak import Reading, Soak
from gateway.cli.settings import add_client_flags, positive
from schemas.errors import SetupError

_READINGS = 20
_SETTLING_SECONDS = 30
_ALLOWED_GROWTH = 0.03


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", required=True, help="a server that nothing else is using")
    add_client_flags(parser)
    add("--seconds", type=positive, default=600, help="how long to go on (default: 600)")
    add("--clients", type=positive, default=8, help="default: 8")


def run(options: argparse.Namespace) -> None:
    if faults := asyncio.run(_soak(options)):
        raise SetupError(f"The soak failed: {'; '.join(faults)}.")


async def _soak(options: argparse.Namespace) -> list[str]:
    async with aclosing(Target(options.url, options.api_key_env)) as target:
        soak = await Soak.of(target)
        before, start = await soak.read(), time.monotonic()
        clients = asyncio.gather(
            *(soak.client(start + options.seconds) for _ in range(options.clients))
        )
        memory = []
        for _ in range(_READINGS):
            await asyncio.sleep(options.seconds / _READINGS)
            memory.append((await soak.read()).megabytes)
            seconds = time.monotonic() - start
            print(
                f"{seconds:5.0f} s {soak.outcomes.total():7} requests {memory[-1]:7.0f} MB",
                flush=True,
            )
        await clients
        after = await _at_rest(soak)
    # The caches fill at first, so the last quarter is compared with the one before.
    quarter = _READINGS // 4
    growth = median(memory[-quarter:]) / (median(memory[-2 * quarter : -quarter]) or 1) - 1
    sent, ended = soak.outcomes.total(), after.ended - before.ended
    print(", ".join(f"{count} {outcome}" for outcome, count in soak.outcomes.most_common()))
    print(f"{ended} of {sent} ended on the server, and {after.in_hand} are still there")
    print(f"{after.held_tokens} cache tokens are held; memory grew by {growth:.1%} at the end")
    checks = {
        "the server's count of requests differs": ended != sent,
        "requests hang": after.in_hand > 0,
        "the cache leaks": after.held_tokens > 0,
        "memory grows": growth > _ALLOWED_GROWTH,
    }
    faults = [f"{description} {count} times" for description, count in soak.faults.items()]
    return [*faults, *(fault for fault, is_found in checks.items() if is_found)]


async def _at_rest(soak: Soak) -> Reading:
    """The last cancellations take a step of the engine to arrive."""
    for _ in range(_SETTLING_SECONDS):
        reading = await soak.read()
        if not (reading.in_hand or reading.held_tokens):
            break
        await asyncio.sleep(1)
    return reading
