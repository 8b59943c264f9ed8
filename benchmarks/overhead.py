"""What the gateway costs in front of a mock upstream, beside LiteLLM in the same run.

python -m benchmarks.overhead [--litellm PROGRAM]
"""

import argparse
import asyncio
import os
import resource
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import aiohttp

from benchmarks.mock_upstream import MODEL, SLOW_TOKENS
from gateway.http.listener import Listener

ROUNDS, SECONDS, CLIENTS, STREAMS = 5, 2, 32, 1000
BODY = {"model": MODEL, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 1}
KEY = f"sk-{secrets.token_hex(32)}"
ENVIRONMENT = {
    **dict.fromkeys(("LOGITGATE_API_KEY", "LITELLM_MASTER_KEY", "OPENAI_API_KEY"), KEY),
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # It would otherwise fetch a price list.
}


@contextmanager
def running(*command: str) -> Iterator[str]:
    """The port is the command's last argument."""
    with Listener("127.0.0.1", 0) as free:
        url = free.url
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    arguments = [*command, url.rpartition(":")[2]]
    with subprocess.Popen(arguments, env=os.environ | ENVIRONMENT, **quiet) as process:
        try:
            asyncio.run(until_ready(url, process))
            yield f"{url}/v1/chat/completions"
        finally:
            process.kill()


async def until_ready(url: str, process: subprocess.Popen) -> None:
    async with aiohttp.ClientSession() as http:
        while process.poll() is None:
            with suppress(aiohttp.ClientError):
                async with http.get(f"{url}/v1/models"):
                    return
            await asyncio.sleep(0.2)
    sys.exit(f"This ended before it was ready: {' '.join(process.args)}")


async def latencies(http: aiohttp.ClientSession, url: str) -> list[float]:
    times, end = [], time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end:
        async with http.post(url, json=BODY) as response:
            assert b"Hello" in await response.read()
        times.append(time.perf_counter() - start)
    return times


async def throughput(http: aiohttp.ClientSession, url: str) -> float:
    start = time.perf_counter()
    clients = await asyncio.gather(*(latencies(http, url) for _ in range(CLIENTS)))
    return sum(map(len, clients)) / (time.perf_counter() - start)


async def open_streams(http: aiohttp.ClientSession, url: str) -> str:
    now = peak = 0

    async def stream() -> bool:
        nonlocal now, peak
        async with http.post(url, json=BODY | {"stream": True, "max_tokens": SLOW_TOKENS}) as reply:
            first = await reply.content.readany()
            peak = max(peak, now := now + 1)
            text = first + await reply.read()
            now -= 1
        return text.count(b"Hello") == SLOW_TOKENS and text.endswith(b"[DONE]\n\n")

    start = time.perf_counter()
    whole = sum(await asyncio.gather(*(stream() for _ in range(STREAMS))))
    seconds = time.perf_counter() - start
    return f"{peak} streams open at once, {whole} whole, in {seconds:.1f} s"


async def compare(urls: dict[str, str]) -> None:
    times: dict[str, list[float]] = {name: [] for name in urls}
    rates: dict[str, list[float]] = {name: [] for name in urls}
    headers = {"Authorization": f"Bearer {KEY}"}
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, raise_for_status=True
    ) as http:
        for _ in range(ROUNDS):
            for name, url in urls.items():
                times[name] += await latencies(http, url)
                rates[name].append(await throughput(http, url))
        for name in urls:
            added = 1000 * (median(times[name]) - median(times["mock"]))
            print(f"{name:<18}{added:6.2f} ms added {median(rates[name]):7.0f} requests/s")
        for name, url in urls.items():
            if name.startswith("logitgate"):
                print(f"{name:<18}{await open_streams(http, url)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--litellm", metavar="PROGRAM", help="its command, to time it too")
    litellm = parser.parse_args().litellm
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as servers:

        def start(*command: str) -> str:
            return servers.enter_context(running(*command))

        urls = {"mock": start(sys.executable, "-m", "benchmarks.mock_upstream")}
        upstream = urls["mock"].removesuffix("/chat/completions")
        serve = [str(Path(sys.executable).with_name("logitgate")), "serve", MODEL]
        serve += ["--upstream", upstream]
        urls["logitgate, tokens"] = start(*serve, "--readout", "likelihood", "--port")
        urls["logitgate, relay"] = start(*serve, "--upstream-kind", "openai", "--port")
        if litellm:
            route = ["--model", f"openai/{MODEL}", "--alias", MODEL, "--api_base", upstream]
            urls["LiteLLM"] = start(litellm, *route, "--host", "127.0.0.1", "--port")
        asyncio.run(compare(urls))


if __name__ == "__main__":
    main()
