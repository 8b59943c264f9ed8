"""Replicas that die, freeze, come back, or aren't what they should be."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from aiohttp import web

from backends.checkpoint import fetch_tokenizer, load_tokenizer
from backends.remote import pool as pools
from gateway.http import streaming
from schemas.errors import SetupError
from tests.support.models import MINILM, SMOLLM
from tests.support.relayed import MockOpenAi
from tests.support.scripted import ScriptedBackend
from tests.support.servers import user
from tests.support.upstreams import MockSglang, MockVllm, gateway, sse

WAIT = 30


@contextmanager
def replicas(loader, count=2):
    with MockOpenAi() as first, MockOpenAi() as second:
        mocks = [first, second][:count]
        with gateway(loader, "ours", upstream=[mock.url for mock in mocks]) as server:
            yield server, *mocks


def ask(server, text="a", **fields):
    return server.post("chat/completions", messages=user(text), **fields)


def events(response):
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


def test_killing_a_replica_loses_no_request_that_had_sent_nothing(loader, monkeypatch):
    monkeypatch.setattr(streaming, "HEADER_WAIT_SECONDS", 0)
    with replicas(loader) as (server, doomed, survivor), ThreadPoolExecutor(8) as clients:
        doomed.pieces = survivor.pieces = [go := threading.Event(), {"content": "Hi"}]
        sent = [clients.submit(ask, server, str(at), stream=at % 2 == 0) for at in range(8)]
        for mock in (doomed, survivor) * 4:
            assert mock.started.acquire(timeout=WAIT)
        doomed.kill()
        go.set()
        assert all('"content":"Hi"' in each.result().text for each in sent)
        assert (len(doomed.bodies), len(survivor.bodies)) == (4, 8)


def test_a_failure_in_mid_stream_is_an_error_event_and_is_not_retried(loader):
    with replicas(loader) as (server, doomed, survivor):
        doomed.pieces = [{"content": "Half"}, threading.Event()]
        body = {"messages": user("a"), "stream": True}
        with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
            received = events(response)
            assert [next(received)["choices"][0]["delta"]["content"] for _ in "ab"] == ["", "Half"]
            doomed.kill()
            (last,) = received
        assert last["error"]["code"] == "upstream_error"
        assert not survivor.bodies


def test_a_whole_reply_starts_over_when_its_engine_breaks_off(loader, tokenizer):
    async def half(request, _):
        async def one_token():
            yield {"choices": [{"token_ids": [200]}]}

        return await sse(request, one_token())

    backend = ScriptedBackend()
    backend.script = tokenizer.encode("Whole")
    with MockVllm(tokenizer, backend) as broken, MockVllm(tokenizer, backend) as sound:
        with gateway(loader, SMOLLM, upstream=[broken.url, sound.url]) as server:
            broken.intercept = half
            assert server.say() == "Whole"
        assert (len(broken.bodies), len(sound.bodies)) == (1, 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_upstream(loader, stream):
    with replicas(loader, 1) as (server, upstream):
        upstream.pieces = [{"content": "a"}, threading.Event()]
        with server.leaving("chat/completions", messages=user("a"), stream=stream):
            assert upstream.started.acquire(timeout=WAIT)
        assert upstream.cancelled.acquire(timeout=WAIT)


@pytest.mark.parametrize("stream", [False, True])
def test_a_dead_upstream_is_a_503_until_it_returns(loader, stream):
    with replicas(loader, 1) as (server, upstream):
        upstream.kill()
        refused = ask(server, stream=stream)
        assert (refused.status_code, server.http.get("/health").status_code) == (503, 503)
        assert str(upstream.port) not in refused.text
        upstream.start()
        assert (ask(server).status_code, server.http.get("/health").status_code) == (200, 200)


def test_an_ejected_replica_gets_requests_again_once_it_is_back(loader, monkeypatch):
    monkeypatch.setattr(pools, "CHECK_EVERY_SECONDS", 0.01)
    with replicas(loader) as (server, flaky, _):
        flaky.kill()
        assert [ask(server, text).status_code for text in "ab"] == [200, 200]
        flaky.start()
        assert any(ask(server, str(at)).is_success and flaky.bodies for at in range(2000))


def test_requests_leave_a_frozen_replica(loader, monkeypatch):
    with replicas(loader) as (server, frozen, survivor):
        frozen.is_frozen = True
        for name in ("CHECK_EVERY_SECONDS", "CHECK_SECONDS", "SILENT_SECONDS"):
            monkeypatch.setattr(pools, name, 0.3)
        assert server.say() == "Hi"
        assert len(survivor.bodies) == 1


@pytest.mark.parametrize("status", [500, 503])
def test_a_request_that_a_replica_fails_ejects_nobody(loader, status):
    async def fail(*_):
        return web.json_response({"error": "Bad luck."}, status=status)

    with replicas(loader) as (server, *mocks):
        for mock in mocks:
            mock.intercept = fail
        assert ask(server).status_code == 502
        assert [len(mock.bodies) for mock in mocks] == [1, 1]
        assert len(server.registry.models["ours"].backend.cards) == 2


def test_a_conversation_stays_on_its_replica_and_new_ones_spread(loader):
    with replicas(loader) as (server, *mocks):
        for turn in range(3):
            for topic in "ab":
                server.say(topic * 500 + "more " * turn)
    topics = [{body["messages"][0]["content"][0] for body in mock.bodies} for mock in mocks]
    assert topics == [{"a"}, {"b"}]


@pytest.mark.parametrize(("mock", "kind"), [(MockVllm, "language model"), (MockOpenAi, "relay")])
def test_a_gateway_starts_before_its_upstream_and_learns_its_kind(loader, tokenizer, mock, kind):
    backend = ScriptedBackend()
    backend.script = tokenizer.encode("Hi")
    with mock(tokenizer, backend) if mock is MockVllm else mock() as upstream:
        upstream.kill()
        with gateway(loader, SMOLLM, upstream=[upstream.url]) as server:
            assert ask(server).status_code == 503
            upstream.start()
            assert server.say() == "Hi"
            (card,) = server.http.get("/v1/models").json()["data"]
    assert (card["kind"], card["max_model_len"]) == (kind, 512)


@pytest.mark.parametrize("mock", [MockVllm, MockSglang])
def test_another_tokenizer_is_caught_at_first_contact(loader, mock):
    with mock(load_tokenizer(fetch_tokenizer(MINILM)), ScriptedBackend()) as upstream:
        settings = {"upstream": [upstream.url]}
        with (
            pytest.raises(SetupError, match="another tokenizer"),
            gateway(loader, SMOLLM, **settings),
        ):
            pass
        upstream.kill()
        with gateway(loader, SMOLLM, **settings) as server:
            upstream.start()
            response = ask(server)
        assert response.status_code == 503
        assert "another tokenizer" in response.text
        assert not upstream.bodies


def test_another_size_of_the_same_family_is_caught(loader, tokenizer):
    class Larger(MockVllm):
        async def _models(self, _):
            return {"data": [{"id": "chat", "owned_by": "vllm", "root": "Maker/Larger"}]}

    with Larger(tokenizer, ScriptedBackend()) as upstream:
        settings = {"upstream": [upstream.url]}
        with pytest.raises(SetupError, match="upstream_model"), gateway(loader, SMOLLM, **settings):
            pass
        with gateway(loader, SMOLLM, upstream_model="chat", **settings) as server:
            assert server.chat()["usage"]["completion_tokens"] == 1


def test_sglang_may_stream_only_its_new_tokens(loader, tokenizer):
    backend = ScriptedBackend()
    backend.script = tokenizer.encode("One two three")
    with MockSglang(tokenizer, backend) as upstream:
        upstream.is_incremental = True
        with gateway(loader, SMOLLM, upstream=[upstream.url]) as server:
            assert server.say() == "One two three"
