"""The workloads: what each client sends, and how much a reply counts for."""

import json
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gateway.bench.text import sentences
from gateway.constraints.validation import violation

Json = Mapping[str, Any]

CHAT_TOKENS = 96
CHAT_SAMPLING = {"temperature": 0.8, "top_p": 0.95}
LABELS = ("billing", "delivery", "refund", "account", "repair", "complaint", "praise", "other")
_EVENT_FIELDS = {
    "person": {"type": "string", "maxLength": 40},
    "object": {"type": "string", "maxLength": 40},
    "place": {"type": "string", "maxLength": 40},
    "days_ago": {"type": "integer", "minimum": 0, "maximum": 365},
    "mood": {"enum": ["positive", "neutral", "negative"]},
    "finished": {"type": "boolean"},
}
QUESTIONS = [
    (f"Which {subject} best fits the {part} of this report?", options.split(", "))
    for part in ("start", "middle", "end", "whole")
    for subject, options in (
        ("topic", "daily work, sport, crime, politics"),
        ("tone", "calm, excited, angry, very sad"),
        ("audience", "children, neighbours, lawyers, foreign visitors"),
        ("priority", "low, medium, high, most urgent"),
    )
]
EVENT_SCHEMA = {
    "type": "object",
    "properties": _EVENT_FIELDS,
    "required": list(_EVENT_FIELDS),
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Workload:
    route: str
    unit: str
    clients: int
    requests_each: int
    prepare: Callable[[str], Callable[[], Json]]
    """Takes the server's `owned_by`, and returns the maker of one run's request bodies."""
    count: Callable[[Json], int]


def story_messages() -> list[dict[str, str]]:
    return [{"role": "user", "content": f"{sentences(2)} Write a long story about this."}]


def _chat(engine: str) -> Callable[[], Json]:
    # llama.cpp filters by top_k and min_p unless they are switched off.
    sampling = {**CHAT_SAMPLING, "top_k": -1, "min_p": 0, "ignore_eos": True}
    return lambda: {"messages": story_messages(), "max_tokens": CHAT_TOKENS, **sampling}


def _prefill(engine: str) -> Callable[[], Json]:
    return lambda: {"messages": [{"role": "user", "content": sentences(122)}], "max_tokens": 1}


def _choice(engine: str) -> Callable[[], Json]:
    system = f"{sentences(23)} Label the next message as one of: {', '.join(LABELS)}."
    spellings: dict[str, Json] = {
        "vllm": {"structured_outputs": {"choice": LABELS}},
        "sglang": {"regex": "|".join(LABELS)},
        "llamacpp": {"grammar": f"root ::= {' | '.join(map(json.dumps, LABELS))}"},
    }
    constraint = spellings.get(engine, {"guided_choice": LABELS})
    return lambda: {
        "messages": [
            {"role": "system", "content": system},
            {"role": "user", "content": sentences(2)},
        ],
        "temperature": 0,
        "max_tokens": 16,
        **constraint,
    }


def _json(engine: str) -> Callable[[], Json]:
    shape = {"type": "json_schema", "json_schema": {"name": "event", "schema": EVENT_SCHEMA}}
    instruction = f"Describe this event as JSON with the keys {', '.join(_EVENT_FIELDS)}."
    return lambda: {
        "messages": [{"role": "user", "content": f"{instruction}\n\n{sentences(1)}"}],
        "temperature": 0,
        "max_tokens": 200,
        "response_format": shape,
    }


def _rerank(engine: str) -> Callable[[], Json]:
    return lambda: {
        "query": sentences(1),
        "documents": [sentences(random.randint(4, 16)) for _ in range(100)],
    }


def decision_state() -> str:
    return sentences(51)


def letter_chats() -> list[list[dict[str, str]]]:
    """A decision as a server with no such route takes it: one chat for each question."""
    state = decision_state()
    texts = (
        "\n".join([state, "", text, *map("{}. {}".format, "ABCD", options), "Reply with a letter."])
        for text, options in QUESTIONS
    )
    return [[{"role": "user", "content": text}] for text in texts]


def _decide(engine: str) -> Callable[[], Json]:
    questions = {
        str(number): {"type": "choice", "instructions": text, "criteria": dict.fromkeys(options)}
        for number, (text, options) in enumerate(QUESTIONS)
    }
    return lambda: {"state": decision_state(), "questions": questions}


def _tokens_out(reply: Json) -> int:
    return int(reply["usage"]["completion_tokens"])


def _tokens_in(reply: Json) -> int:
    return int(reply["usage"]["prompt_tokens"])


def _is_label(reply: Json) -> int:
    """A server that ignores the constraint gets no credit."""
    return reply["choices"][0]["message"]["content"] in LABELS


def _is_event(reply: Json) -> int:
    return violation(EVENT_SCHEMA, reply["choices"][0]["message"]["content"] or "") is None


def _documents(reply: Json) -> int:
    return len(reply if isinstance(reply, list) else reply["results"])


WORKLOADS = {
    "chat1": Workload("chat/completions", "tokens/s", 1, 4, _chat, _tokens_out),
    "chat16": Workload("chat/completions", "tokens/s", 16, 2, _chat, _tokens_out),
    "prefill": Workload("chat/completions", "tokens/s", 1, 4, _prefill, _tokens_in),
    "choice": Workload("chat/completions", "requests/s", 4, 25, _choice, _is_label),
    "json": Workload("chat/completions", "replies/s", 4, 8, _json, _is_event),
    "decide": Workload(
        "systemone", "questions/s", 1, 4, _decide, lambda reply: len(reply["answers"])
    ),
    "rerank": Workload("rerank", "documents/s", 1, 5, _rerank, _documents),
}
