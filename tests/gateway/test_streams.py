"""Streams over a real socket, from a backend whose every token the test decides."""

import json
import threading

import openai
import pytest

from gateway.http import streaming
from schemas.errors import BackendError
from tests.support.scripted import language_model
from tests.support.servers import contents, serving, user


@pytest.fixture(scope="module")
def model(tokenizer):
    return language_model(tokenizer)


@pytest.fixture(scope="module")
def scripted(model):
    with serving({"first": model, "alias": model}) as server:
        yield server


def test_a_character_that_spans_tokens_arrives_whole(scripted, model, tokenizer):
    model.backend.script = tokenizer.encode("🦩𠮷\u2028!")
    assert len(model.backend.script) > 4
    deltas = [text for text in contents(scripted.events(messages=user("a"))) if text]
    assert deltas == ["🦩", "𠮷", "\u2028", "!"]
    assert scripted.say() == "".join(deltas)


def test_no_part_of_a_stop_string_is_sent(scripted, model, tokenizer):
    model.backend.script = tokenizer.encode("four, fine; four, five, six")
    events = scripted.events(messages=user("a"), stop=["four, five"], logprobs=True)
    assert "".join(contents(events)) == "four, fine; "
    assert "five" not in json.dumps(events)
    assert events[-1]["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("n", [1, 2])
def test_a_failure_in_mid_stream_is_an_error_and_not_a_short_reply(scripted, model, n):
    model.backend.script = [100, BackendError("It broke.")]
    ask = {"model": "alias", "messages": user("a"), "n": n}
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="unused", max_retries=0) as client:
        with pytest.raises(openai.APIError, match="It broke"):
            list(client.chat.completions.create(**ask, stream=True))
        with pytest.raises(openai.InternalServerError, match="It broke"):
            client.chat.completions.create(**ask)


def test_a_silent_backend_gets_empty_deltas_as_heartbeats(scripted, model, monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.01)
    resume = threading.Event()
    model.backend.script = [resume, 100]
    body = {"messages": user("a"), "stream": True}
    with scripted.http.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = filter(None, response.iter_lines())
        role, heartbeat = (json.loads(next(lines).removeprefix("data: ")) for _ in range(2))
        resume.set()
        assert list(lines)[-1] == "data: [DONE]"
    assert heartbeat["id"] == role["id"]
    assert (heartbeat["choices"][0]["delta"], heartbeat["choices"][0]["finish_reason"]) == (
        {},
        None,
    )


def test_an_unhealthy_backend_fails_the_health_check(scripted):
    assert scripted.http.get("/health").status_code == 503


def test_model_must_be_named_when_several_fit(model, tokenizer):
    with serving({"a": model, "b": language_model(tokenizer)}) as server:
        ambiguous = server.post("completions", prompt="a")
        absent = server.post("rerank", query="a", documents=["a"])
    assert (ambiguous.status_code, absent.status_code) == (400, 404)
    assert "one of: a, b" in ambiguous.text
    assert "no reranker" in absent.text
