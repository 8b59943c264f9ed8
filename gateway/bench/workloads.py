"""The workloads: what each client sends, and how much a reply counts for."""

import json
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from gateway.bench.text import PLACES, QUALITIES, THINGS, sentences
from gateway.constraints.validation import violation

Json = Mapping[str, Any]

CHAT_TOKENS = 96
CHAT_SAMPLING = {"temperature": 0.8, "top_p": 0.95}
LABELS = ("billing", "delivery", "refund", "account", "repair", "complaint", "praise", "other")
_MANY_LABELS = [" ".join(words) for words in product(QUALITIES[:2], THINGS, PLACES)][:255]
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
    shares_prompt: bool = False


def story_messages() -> list[dict[str, str]]:
    return [{"role": "user", "content": f"{sentences(2)} Write a long story about this."}]


def _chat(engine: str, context_sentences: int = 0, **fields: Any) -> Callable[[], Json]:
    # llama.cpp filters by top_k and min_p unless they are switched off.
    fields |= {**CHAT_SAMPLING, "top_k": -1, "min_p": 0, "ignore_eos": True}
    system = [{"role": "system", "content": sentences(context_sentences)}] * bool(context_sentences)
    return lambda: {"messages": [*system, *story_messages()], "max_tokens": CHAT_TOKENS, **fields}


def _edit(engine: str) -> Callable[[], Json]:
    request = "Repeat this text exactly, word for word:\n\n{}"
    return lambda: {
        "messages": [{"role": "user", "content": request.format(sentences(11))}],
        "temperature": 0,
        "max_tokens": 140,
    }


def _prefill(engine: str) -> Callable[[], Json]:
    return lambda: {"messages": [{"role": "user", "content": sentences(122)}], "max_tokens": 1}


def _choice(engine: str, labels: Sequence[str] = LABELS) -> Callable[[], Json]:
    system = f"{sentences(23)} Label the next message as one of: {', '.join(labels)}."
    spellings: dict[str, Json] = {
        "vllm": {"structured_outputs": {"choice": labels}},
        "sglang": {"regex": "|".join(labels)},
        "llamacpp": {"grammar": f"root ::= {' | '.join(map(json.dumps, labels))}"},
    }
    constraint = spellings.get(engine, {"guided_choice": labels})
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


def _rerank(engine: str, documents: int = 100) -> Callable[[], Json]:
    return lambda: {
        "query": sentences(1),
        "documents": [sentences(random.randint(4, 16)) for _ in range(documents)],
    }


def decision_state() -> str:
    return sentences(51)


def letter_chats(state: str) -> list[list[dict[str, str]]]:
    """A decision as a server with no such route takes it: one chat for each question."""
    texts = (
        "\n".join(
            [
                state,
                "",
                text,
                *map("{}. {}".format, "ABCD", options, strict=True),
                "Reply with a letter.",
            ]
        )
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
    return reply["choices"][0]["message"]["content"] in (*LABELS, *_MANY_LABELS)


def _is_event(reply: Json) -> int:
    return violation(EVENT_SCHEMA, reply["choices"][0]["message"]["content"] or "") is None


def _documents(reply: Json) -> int:
    return len(reply if isinstance(reply, list) else reply["results"])


def _answers(reply: Json) -> int:
    return len(reply["answers"])


_CHAT = "chat/completions"
_streamed = partial(_chat, stream=True, stream_options={"include_usage": True})
_penalised = partial(_chat, logprobs=True, top_logprobs=5, frequency_penalty=0.3)

WORKLOADS = {
    "json": Workload(_CHAT, "replies/s", 4, 3, _json, _is_event),
    "choice": Workload(_CHAT, "requests/s", 4, 12, _choice, _is_label, shares_prompt=True),
    "decide": Workload("systemone", "questions/s", 1, 3, _decide, _answers),
    "chat16": Workload(_CHAT, "tokens/s", 16, 1, _chat, _tokens_out),
    "rerank": Workload("rerank", "documents/s", 1, 3, _rerank, _documents),
    "prefill": Workload(_CHAT, "tokens/s", 1, 2, _prefill, _tokens_in),
    "chat1": Workload(_CHAT, "tokens/s", 1, 3, _chat, _tokens_out),
    "edit": Workload(_CHAT, "tokens/s", 1, 4, _edit, _tokens_out),
}
MAIN_WORKLOADS = list(WORKLOADS)
WORKLOADS |= {
    "chat64": Workload(_CHAT, "tokens/s", 64, 1, _chat, _tokens_out),
    "stream16": Workload(_CHAT, "tokens/s", 16, 1, _streamed, _tokens_out),
    "logprobs16": Workload(_CHAT, "tokens/s", 16, 1, _penalised, _tokens_out),
    "context4000": Workload(
        _CHAT,
        "tokens/s",
        1,
        2,
        partial(_chat, context_sentences=325),
        _tokens_out,
        shares_prompt=True,
    ),
    "choice255": Workload(
        _CHAT,
        "requests/s",
        4,
        6,
        partial(_choice, labels=_MANY_LABELS),
        _is_label,
        shares_prompt=True,
    ),
    "rerank1000": Workload(
        "rerank", "documents/s", 1, 1, partial(_rerank, documents=1000), _documents
    ),
}
