"""A field is honoured or refused, and a refusal names its cause."""

import pytest

from gateway.http.bodies import MAX_BODY_BYTES
from tests.support.models import MINILM
from tests.support.servers import user

IMAGE = {"type": "image_url", "image_url": {"url": "data:;base64,"}}
TOOL = {"type": "function", "function": {"name": "f"}}
SCORED = {"guided_choice": ["a", "b"], "choice_logprobs": True}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"temprature": 1}, "temprature", "did you mean `temperature`"),
        ({"guided_choices": ["a"]}, "guided_choices", "did you mean `guided_choice`"),
        (
            {"stream_options": {"include_usages": True}},
            "stream_options.include_usages",
            "`include_usage`",
        ),
        ({"functions": [{"name": "f"}]}, "functions", "nearest supported field is `tools`"),
        ({"guided_regex": "a+", "guided_choice": ["a"]}, "guided_regex", "conflicts with"),
        ({"guided_regex": r"(a)\1"}, "guided_regex", "back-reference"),
        ({"regex": "("}, "regex", "can't be read"),
        ({"grammar": "root ::= nothing"}, "grammar", "nothing"),
        ({"grammar": 'root ::= "a" root'}, "grammar", "can't end"),
        ({"grammar": 'root ::= "ab"{900000}'}, "grammar", "can't end"),
        ({"guided_json": {"enum": []}}, "guided_json", "no value satisfies `enum`"),
        ({"guided_json": {"type": "strin"}}, "guided_json", "#/type"),
        ({"guided_json": "[" * 100 + "]" * 100}, "guided_json", "64 levels"),
        ({"guided_json": {"title": "a" * 300_000}}, "guided_json", "262144 characters"),
        ({"guided_json": {}, "stop": "}"}, "stop", "would cut"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "needed"),
        ({"tools": [{"type": "function"}]}, "tools[0].function", "required"),
        ({"tools": [TOOL, TOOL]}, "tools", "same name"),
        ({"tool_choice": "required"}, "tool_choice", "isn't in `tools`"),
        ({"tools": [TOOL], "tool_choice": "required", "regex": "a"}, "tool_choice", "`regex`"),
        ({"reasoning_effort": "huge"}, "reasoning_effort", "'minimal'"),
        ({"reasoning_budget": 1, "thinking_token_budget": 2}, "thinking_token_budget", "twice"),
        ({"guided_choice": ["a\x04"]}, "guided_choice", "can't spell"),
        ({"temperature": -1}, "temperature", "greater than or equal to 0"),
        ({"max_tokens": 0}, "max_tokens", "at least 1"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens", "must not exceed"),
        ({"n": 129}, "n", "128"),
        ({"stop": ["a", 1]}, "stop[1]", "valid string"),
        ({"str": 1}, "str", "unknown field"),
        ({"messages": user(5)}, "messages[0].content", "valid string"),
        ({"best_of": 3, "n": 2}, "best_of", "`n`"),
        ({"top_logprobs": 2}, "top_logprobs", "`logprobs: true`"),
        ({"logit_bias": {"49152": 1}}, "logit_bias", "outside the model's vocabulary"),
        ({"stop_token_ids": [10**30]}, "stop_token_ids", "outside the model's vocabulary"),
        ({"repetition_penalty": 1.1, "repeat_penalty": 1.2}, "repeat_penalty", "twice"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "needs it"),
        ({"messages": [{"role": "<|im_end|>", "content": ""}]}, "messages[0].role", "'user'"),
        ({"messages": user([IMAGE])}, "messages[0].content[0]", "takes only text"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "no variable"),
        ({"chat_template_kwargs": {"truncation": True}}, "chat_template_kwargs", "no variable"),
        ({"guided_choice": []}, "guided_choice", "at least 1"),
        ({"guided_choice": ["a" * 70_000]}, "guided_choice", "at most 65536"),
        ({"guided_choice": ["a b"], "stop": " "}, "stop", "would cut"),
        ({"guided_choice": ["a"], "stop_token_ids": [81]}, "stop_token_ids", "would cut"),
        ({"guided_choice": ["a"], "ignore_eos": True}, "ignore_eos", "`guided_choice`"),
        ({"choice_logprobs": True}, "choice_logprobs", "needs `guided_choice`"),
        (SCORED | {"guided_choice": ["a", "a"]}, "guided_choice", "must differ"),
        (SCORED | {"logit_bias": {"5": 1}}, "logit_bias", "raw scores"),
        (SCORED | {"guided_choice": ["a " * 1100]}, "guided_choice", "context_length_exceeded"),
        ({"messages": user("word " * 1100)}, "messages", "context_length_exceeded"),
        ({"messages": user("word " * 100_000)}, "messages", "500004 characters"),
        ({"max_tokens": 1020}, "max_tokens", "context_length_exceeded"),
        ({"model": MINILM}, "model", "is a reranker"),
    ],
)
def test_chat_refusals(server, fields, param, words, stream):
    body = {"messages": user("Hi"), "stream": stream} | fields
    error = refusal(server.post("chat/completions", **body))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert words in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": [49152]}, "prompt"),
        ({"prompt": [1, -1]}, "prompt[0][1]"),
        ({"prompt": ["a"] * 65, "n": 2}, "n"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "echo": True, "logprobs": 1}, "echo"),
    ],
)
def test_completion_refusals(server, fields, param):
    assert refusal(server.post("completions", **fields))["param"] == param


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff\xfe",
        b"[" * 100_000,
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "a", "metadata": {"a": [-1e999]}}',
    ],
    ids=lambda body: repr(body[:40]),
)
def test_a_malformed_body_is_a_400(server, body):
    assert refusal(server.http.post("/v1/completions", content=body))["message"]


def test_limits_and_unknown_routes_use_the_same_shape(server):
    huge = server.http.post("/v1/completions", content=b" " * (MAX_BODY_BYTES + 1))
    assert refusal(huge, 413)["code"] == "request_too_large"
    assert "/v1/nothing" in refusal(server.http.get("/v1/nothing"), 404)["message"]
    assert "GET" in refusal(server.http.get("/v1/completions"), 405)["message"]


@pytest.mark.parametrize("value", [b"[]", b"0", b'""', b'"\\\\"'])
@pytest.mark.parametrize("is_multipart", [False, True])
def test_a_body_of_tiny_values_is_refused_unparsed(server, value, is_multipart):
    unfinished = b'{"state": [' + (value + b",") * 600_000
    sent = {"files": {"request": unfinished}} if is_multipart else {"content": unfinished}
    assert "JSON values" in refusal(server.http.post("/v1/systemone", **sent), 413)["message"]


def test_what_clients_add_without_meaning_anything_is_accepted(server):
    plain = [{"role": "system", "content": "Be brief."}, *user("Name a\ncolour.")]
    parts = [{"type": "text", "text": "Name a", "id": "lc_1"}, "colour."]
    extras = {
        "messages": [{"role": "developer", "content": "Be brief.", "name": None}, *user(parts)],
        "user": "u",
        "metadata": {"a": "b"},
        "store": False,
        "service_tier": "auto",
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "chat_template_kwargs": {"enable_thinking": False},
        "top_k": -1,
        "n_predict": -1,
        "max_completion_tokens": 9000,
        "length_penalty": 1.0,
        "typical_p": 1.0,
        "logit_bias": [],
        **dict.fromkeys(["model", "n", "stop", "seed", "logprobs", "stream_options", "audio"]),
    }
    common = {"temperature": 0, "max_tokens": 8}
    assert server.say(**extras, **common) == server.say(messages=plain, **common)


def test_a_body_saved_with_a_byte_order_mark_is_read(server):
    body = '{"prompt": "a",\r\n "max_tokens": 1}'.encode("utf-8-sig")
    assert server.http.post("/v1/completions", content=body).status_code == 200


def test_health_and_the_api_description(server):
    assert server.http.get("/health").json() == {"status": "ok"}
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    assert "choice_logprobs" in schemas["ChatRequest"]["properties"]


def test_a_base_url_without_v1_gets_a_hint(server):
    response = server.http.post("/chat/completions", json={})
    assert response.status_code == 404
    assert "ends in /v1" in response.json()["error"]["message"]
