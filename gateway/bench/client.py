"""Drives a workload against one server."""

import asyncio
import json
import random
import time

from gateway.bench.extraction import answer_of, example, request, right_fields
from gateway.bench.traps import TRAPS, is_right
from gateway.bench.workloads import Json, Workload, letter_chats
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

    async def rate(self, workload: Workload, model: Json, *, warms_up: bool) -> float:
        """Units a second. Each round has a new shared prompt, which one untimed request caches."""
        engine = model.get("owned_by", "")
        make_body = workload.prepare(engine)

        async def ask(body: Json) -> int:
            if workload.route == "systemone" and engine != "logitgate":
                return await self._decide_by_letters(body, engine)
            return workload.count(await self._reply(workload.route, body))

        async def client(bodies: list[Json]) -> int:
            return sum([await ask(body) for body in bodies])

        async def run(requests_each: int) -> float:
            shares: list[list[Json]] = [
                [{"model": model["id"], **make_body()} for _ in range(requests_each)]
                for _ in range(workload.clients)
            ]
            start = time.perf_counter()
            return sum(await asyncio.gather(*map(client, shares))) / (time.perf_counter() - start)

        if warms_up or workload.shares_prompt:
            await run(1)
        return await run(workload.requests_each)

    async def _reply(self, route: str, body: Json) -> Json:
        """Of a stream, its last event, which has the usage."""
        if not body.get("stream"):
            reply: Json = await self.call("POST", route, body)
            return reply
        events = (await self.send("POST", f"/v1/{route}", body)).text.split("data: ")
        return dict(json.loads(events[-2]))

    async def _decide_by_letters(self, decision: Json, engine: str) -> int:
        """The first chat fills the server's cache with the state."""

        async def ask(messages: list[dict[str, str]]) -> None:
            body = {
                "model": decision["model"],
                "messages": messages,
                "max_tokens": 1,
                "temperature": 0,
            }
            await self.call(
                "POST", "chat/completions", body | {"logprobs": True, "top_logprobs": 5}
            )

        first, *others = chats = letter_chats(decision["state"])
        await ask(first)
        if engine == "llamacpp":  # Each of its slots would compute the state again.
            for messages in others:
                await ask(messages)
        else:
            await asyncio.gather(*map(ask, others))
        return len(chats)

    async def extraction_accuracy(self, model: Json, examples: int, fields: int) -> tuple[int, int]:
        """The fields that were right, and how many there were."""
        right = total = 0
        for number in range(examples):
            body, truth = example(number, fields)
            reply = await self.call("POST", "chat/completions", {"model": model["id"], **body})
            right, total = right + right_fields(reply, truth), total + len(truth)
        return right, total

    async def right_replies(self, model: Json, trap: str, examples: int) -> int:
        right = 0
        for number in range(examples):
            prompt, schema, truth = TRAPS[trap](random.Random(number))
            body = {"model": model["id"], **request(prompt, schema)}
            right += is_right(answer_of(await self.call("POST", "chat/completions", body)), truth)
        return right
