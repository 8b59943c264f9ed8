"""Request bodies for the API description. None names a model, so that they work on any server."""

from typing import Any

from fastapi.openapi.models import Example

from schemas.config import DEFAULT_MODELS

# Not the running server's own, since the description is read without a key.
MODEL_NAMES = {name: Example(value=name) for name in DEFAULT_MODELS}

_TICKET = "I was charged twice for my order. Please refund one of the payments."
_TEAMS = {"billing": "Charges and refunds", "shipping": "Parcels and delivery"}
_QUERY = "How many people live in Berlin?"
_DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 in 2019.",
]
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
_WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


def _chat(text: str, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], **fields, "temperature": 0}


# By route, then by title.
EXAMPLES: dict[str, dict[str, dict[str, Any]]] = {
    "/v1/chat/completions": {
        "A reply": _chat("What is the capital of France?", max_tokens=64),
        "A stream": _chat("What is the capital of France?", max_tokens=64, stream=True),
        "A choice, with probabilities": _chat(
            'Is this review positive or negative? "The battery died after one day."',
            guided_choice=["Positive", "Negative"],
            choice_logprobs=True,
        ),
        "JSON that satisfies a schema": _chat(
            "Ann is 34. Give her name and age as JSON.",
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "person", "schema": _PERSON},
            },
            max_tokens=128,
        ),
        "A reasoning budget": _chat(
            "Is 391 a prime?", reasoning_budget=200, guided_choice=["Yes", "No"]
        ),
        "A tool call": _chat(
            "What is the weather in Oslo?",
            tools=[{"type": "function", "function": _WEATHER}],
            tool_choice="required",
            parallel_tool_calls=False,
            max_tokens=128,
        ),
    },
    "/v1/completions": {
        "A continuation": {"prompt": "Once upon a time", "max_tokens": 32},
        "A regular expression": {
            "prompt": "Apollo 11 landed on the Moon in the year ",
            "guided_regex": "[0-9]{4}",
            "temperature": 0,
        },
    },
    "/v1/systemone": {
        "A choice and a yes/no question": {
            "state": _TICKET,
            "questions": {
                "team": {
                    "type": "choice",
                    "instructions": "Which team should handle this?",
                    "criteria": _TEAMS,
                },
                "refund": {"type": "noul", "instructions": "Does the customer want money back?"},
            },
        }
    },
    "/v1/decisions": {
        "A choice and a yes/no question": {
            "input": _TICKET,
            "questions": [
                {
                    "type": "choice",
                    "instructions": "Which team should handle this?",
                    "choices": [{"value": k, "description": v} for k, v in _TEAMS.items()],
                },
                {"type": "predicate", "instructions": "Does the customer want money back?"},
            ],
        }
    },
    "/v1/rerank": {
        "With the documents": {"query": _QUERY, "documents": _DOCUMENTS, "return_documents": True}
    },
    "/v2/rerank": {"Only the best": {"query": _QUERY, "documents": _DOCUMENTS, "top_n": 1}},
    "/rerank": {"As TEI's clients ask": {"query": _QUERY, "texts": _DOCUMENTS}},
    "/v1/embeddings": {"Two texts": {"input": _DOCUMENTS}},
}
