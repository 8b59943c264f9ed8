"""Drives a workload against one server."""

import asyncio
import time

from gateway.bench.extraction import example, right_fields
from gateway.bench.workloads import Json, Workload
from gateway.client import Client


class Target(Client):
    async def find_model(self, workload: Workload, name: str | None) -> Json | None:
        """The named model, or the first that fits. Other servers don't say what kind theirs are."""
        kind = "reranker" if workload.route == "rerank" else "language model"
        cards: list[Json] = (await self.call("GET", "models"))["data"]
        if name:
            return {**(cards[0] if cards else {}), "id": name}
        kinds = (kind, "relay") if workload.route == "chat/completions" else (kind,)
        return next((card for card in cards if card.get("kind", kind) in kinds), None)

    async def rate(self, workload: Workload, model: Json) -> float:
        """Units a second, after one untimed request from each client."""
        make_body = workload.prepare(model.get("owned_by", ""))

        async def client(requests: int) -> int:
            bodies = [{"model": model["id"], **make_body()} for _ in range(requests)]
            return sum([workload.count(await self.call("POST", workload.route, b)) for b in bodies])

        async def run(requests_each: int) -> int:
            return sum(await asyncio.gather(*map(client, [requests_each] * workload.clients)))

        await run(1)
        start = time.perf_counter()
        units = await run(workload.requests_each)
        return units / (time.perf_counter() - start)

    async def extraction_accuracy(self, model: Json, examples: int) -> tuple[int, int]:
        """The fields that were right, and how many there were."""
        right = total = 0
        for number in range(examples):
            body, truth = example(number)
            reply = await self.call("POST", "chat/completions", {"model": model["id"], **body})
            right, total = right + right_fields(reply, truth), total + len(truth)
        return right, total
