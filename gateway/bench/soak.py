"""Mixed traffic for a long time, with clients that leave and requests that are wrong."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from gateway.bench.client import Target
from gateway.bench.workloads import WORKLOADS, Json, Workload
from schemas.errors import SetupError

# By workload, its share of the requests.
_MIX = {"chat1": 6, "choice": 6, "json": 4, "decide": 2, "rerank": 1, "prefill": 1}
_LEAVING_SHARE = _INVALID_SHARE = 0.1
_FAULTS: tuple[Json, ...] = (
    {"temperature": -1},
    {"unknown": 1},
    {"model": "absent"},
    {"guided_json": {"type": "nonsense"}},
    {"guided_grammar": "root ::= ("},
    {"cache_salt": "long" * 1000},
)


@dataclass(frozen=True)
class Reading:
    """The server's own metrics at one moment."""

    ended: int
    in_hand: int
    held_tokens: int
    megabytes: float


class Soak:
    def __init__(self, target: Target, models: dict[str, Json]) -> None:
        """`models` has a card for each workload that the server can take."""
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self._target = target
        self._makers: dict[str, Callable[[], Json]] = {
            name: WORKLOADS[name].prepare("") for name in models
        }
        self._models = models

    @classmethod
    async def of(cls, target: Target) -> Soak:
        cards = {name: await target.find_model(WORKLOADS[name], None) for name in _MIX}
        if not any(cards.values()):
            raise SetupError("The server has no language model and no reranker.")
        return cls(target, {name: card for name, card in cards.items() if card})

    async def client(self, end: float) -> None:
        while time.monotonic() < end:
            (name,) = random.choices([*self._models], [_MIX[each] for each in self._models])
            workload = WORKLOADS[name]
            body: dict[str, Any] = {"model": self._models[name]["id"], **self._makers[name]()}
            if "messages" in body:
                body["stream"] = random.random() < 0.5
            is_invalid = random.random() < _INVALID_SHARE
            if is_invalid:
                body |= random.choice(_FAULTS)
            leaves = random.random() < _LEAVING_SHARE
            try:
                async with asyncio.timeout(random.uniform(0.1, 1) if leaves else None):
                    self.outcomes[await self._send(workload, body, is_invalid)] += 1
            except TimeoutError:
                self.outcomes["left early"] += 1
            except httpx2.HTTPError as error:
                self.outcomes[self._fault(f"{name} failed with {type(error).__name__}")] += 1

    async def _send(self, workload: Workload, body: Json, is_invalid: bool) -> str:
        response = await self._target.http.post(f"/v1/{workload.route}", json=body)
        if is_invalid and response.status_code in (400, 404):
            return "refused"
        if is_invalid or not response.is_success:
            return self._fault(f"{workload.route} answered {response.status_code}")
        if body.get("stream"):
            is_right = response.text.endswith("[DONE]\n\n") and '{"error":' not in response.text
        else:
            is_right = workload.count(response.json()) > 0
        return "answered" if is_right else self._fault(f"{workload.route} gave a broken reply")

    def _fault(self, description: str) -> str:
        self.faults[description] += 1
        return "wrong"

    async def read(self) -> Reading:
        text = (await self._target.send("GET", "/metrics")).text
        samples = [each for one in text_string_to_metric_families(text) for each in one.samples]

        def total(name: str, **labels: str) -> int:
            fitting = (each for each in samples if labels.items() <= each.labels.items())
            return round(sum(each.value for each in fitting if each.name == name))

        return Reading(
            ended=total("logitgate_requests_total"),
            in_hand=total("logitgate_requests_running") + total("logitgate_requests_waiting"),
            held_tokens=total("logitgate_cache_tokens", state="held"),
            megabytes=total("process_resident_memory_bytes") / 1e6,
        )
