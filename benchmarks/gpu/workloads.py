"""The workloads. Each is a wave of requests that arrive together, as tokens."""

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from backends.base import Branch, Generation, Grammar, LanguageBackend, Sampling
from benchmarks.gpu.models import END

TEMPERATURE, TOP_P = 0.8, 0.95
_EVENT = r"""
root ::= "{\"person\": " text ", \"object\": " text ", \"place\": " text rest
rest ::= ", \"days_ago\": " [1-9] [0-9]? ", \"mood\": " mood ", \"finished\": " flag "}"
text ::= "\"" [^\u0000-\u001f"\\]{0,40} "\""
mood ::= "\"positive\"" | "\"neutral\"" | "\"negative\""
flag ::= "true" | "false"
"""
_LABELS = ("billing", "delivery", "refund", "account", "repair", "complaint", "praise", "other")
_CHOICE = "root ::= " + " | ".join(f'"{label}"' for label in _LABELS)


@dataclass(frozen=True)
class Workload:
    unit: str
    count: int
    """How many of the unit one wave makes."""
    prompts: Callable[[], list[list[int]]]
    tokens: int = 1
    """The most that each reply may have."""
    grammar: str | None = None
    options: list[list[int]] = field(default_factory=list)
    """If there are any, they are scored after each prompt, and nothing is generated."""


def _text(length: int) -> list[int]:
    return random.choices(range(300, 2000), k=length)


def _after(shared: list[int], count: int, length: int) -> list[list[int]]:
    return [shared + _text(length) for _ in range(count)]


def workloads(tokens: int) -> dict[str, Workload]:
    """A chat has that many `tokens` in its prompt, and as many in its reply."""
    document, instructions = _text(32_000), _text(300)

    def chat(clients: int) -> Workload:
        return Workload("tokens/s", clients * tokens, partial(_after, [], clients, tokens), tokens)

    def long_among_short() -> list[list[int]]:
        return _after(document, 1, 16) + _after([], 16, tokens)

    answers = [[token] for token in range(65, 69)]
    return {
        **{f"chat{clients}": chat(clients) for clients in (1, 64, 256)},
        "long": Workload("tokens/s", 17 * tokens, long_among_short, tokens),
        "prefill": Workload("tokens/s", 8 * 2048, partial(_after, [], 8, 2048)),
        "json": Workload("replies/s", 16, partial(_after, [], 16, 64), 200, _EVENT),
        "choice": Workload("requests/s", 16, partial(_after, instructions, 16, 32), 16, _CHOICE),
        "decide": Workload("questions/s", 16, lambda: _after(_text(640), 16, 40), options=answers),
        "rerank": Workload(
            "documents/s", 100, lambda: _after(_text(64), 100, 128), options=answers[:2]
        ),
    }


async def run_wave(
    backend: LanguageBackend, workload: Workload, prompts: list[list[int]]
) -> list[int]:
    """Returns how many tokens each reply had."""
    if workload.options:
        await backend.score([Branch(prompt, workload.options) for prompt in prompts])
        return [1] * len(prompts)
    grammar = Grammar(workload.grammar) if workload.grammar else None
    stops = frozenset({END} if grammar else ())

    async def reply(prompt: list[int]) -> int:
        sampling = Sampling(random.getrandbits(32), temperature=TEMPERATURE, top_p=TOP_P)
        asked = Generation(prompt, workload.tokens, sampling, stops, grammar=grammar)
        return sum([len(chunk.tokens) async for chunk in await backend.generate(asked)])

    return await asyncio.gather(*map(reply, prompts))
