"""More than the server can take, clients that stall, and stopping. Backends wait on events."""

import asyncio
import gzip
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import islice
from types import SimpleNamespace

import httpx2
import pytest

from backends.base import Chunk, Token
from gateway.http import admission, connections, streaming
from tests.support.relayed import MockOpenAi
from tests.support.scripted import ScriptedBackend, language_model
from tests.support.servers import launched, serving, user

WAIT = 30
BODY = {"messages": user("a")}


class Held(ScriptedBackend):
    """It stops at `stage` until it is cancelled or let go."""

    def __init__(self, stage):
        super().__init__()
        self.stage, self.go = stage, threading.Event()
        self.reached, self.left = threading.Semaphore(0), threading.Semaphore(0)

    async def _hold(self, stage):
        if stage == self.stage:
            self.reached.release()
            try:
                while not self.go.is_set():  # noqa: ASYNC110 (a thread can't be cancelled)
                    await asyncio.sleep(0.005)
            finally:
                self.left.release()

    async def prepare(self, grammar):
        await self._hold("compiling")

    async def check(self, generation):
        await self._hold("checking")

    async def _play(self, script):
        await self._hold("queued")
        yield Chunk([Token(100)], 0)
        await self._hold("writing")
        yield Chunk([Token(100)], 0, "length")


def ask(server, **fields):
    return server.post("chat/completions", **BODY, **fields)


def ended(server, outcome, count):
    """A request's place is freed a few turns of the server's loop after its work has stopped."""
    return any(server.metric("requests_total", outcome=outcome) == count for _ in range(1000))


@pytest.mark.parametrize("stream", [False, True])
def test_ten_requests_with_room_for_two(tokenizer, stream):
    busy = language_model(tokenizer, Held("queued"))
    models = {"m": busy, "alias": busy, "other": language_model(tokenizer)}
    with serving(models, max_queue=2) as server, ThreadPoolExecutor(10) as clients:
        names = ["m", "alias"] * 5
        replies = as_completed(clients.submit(ask, server, model=m, stream=stream) for m in names)
        refused = [each.result() for each in islice(replies, 8)]
        assert [(each.status_code, each.headers["retry-after"]) for each in refused] == [
            (429, "1")
        ] * 8
        assert server.metric("requests_waiting", model="m") == 2
        assert ask(server, model="other").status_code == 200
        busy.backend.go.set()
        assert [each.result().status_code for each in replies] == [200, 200]
        assert server.metric("refusals_total", model="m", status="429") == 8
        assert ended(server, "ok", 3)
        assert ask(server, model="m").status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["compiling", "checking", "queued", "writing"])
def test_a_client_that_leaves_gives_up_its_place(tokenizer, stage, stream):
    backend = Held(stage)
    with serving({"m": language_model(tokenizer, backend)}, max_queue=1) as server:
        with server.leaving("chat/completions", **BODY, guided_choice=["a"], stream=stream):
            assert backend.reached.acquire(timeout=WAIT)
            assert ask(server).status_code == 429
        assert backend.left.acquire(timeout=WAIT)
        assert ended(server, "cancelled", 1)
        backend.go.set()
        assert ask(server).status_code == 200


@pytest.mark.parametrize(("stage", "stream"), [("checking", 0), ("writing", 0), ("writing", 1)])
def test_the_deadline_ends_a_request_and_its_work(tokenizer, stage, stream):
    backend = Held(stage)
    with serving({"m": language_model(tokenizer, backend)}, request_timeout=1) as server:
        response = ask(server, stream=bool(stream))
        assert backend.left.acquire(timeout=WAIT)
        assert ended(server, "failed", 1)
    assert response.status_code == (200 if stream else 504)
    assert "deadline_exceeded" in response.text


def test_each_key_has_a_rate_of_its_own(tokenizer, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 1000.1)
    monkeypatch.setattr(admission, "time", clock)
    with serving({"m": language_model(tokenizer)}, api_key="a,b", rate_limit=7) as server:

        def burst(key, count):
            server.http.headers["Authorization"] = f"Bearer {key}"
            return [ask(server).headers.get("retry-after") for _ in range(count)]

        assert burst("a", 9) == [None] * 7 + ["9", "9"]
        assert burst("b", 1) == [None]
        clock.monotonic = lambda: 1009.1
        assert burst("a", 2) == [None, "9"]


def test_large_bodies_have_a_budget_that_small_ones_dont_need(tokenizer, monkeypatch):
    monkeypatch.setattr(admission, "_LARGEST_BODIES", 1)
    backend = Held("queued")
    large = gzip.compress(json.dumps(BODY).encode() + b" " * 9 * 2**20)
    with serving({"m": language_model(tokenizer, backend)}) as server, ThreadPoolExecutor() as pool:

        def send_large():
            headers = {"Content-Encoding": "gzip"}
            return server.http.post("/v1/chat/completions", content=large, headers=headers)

        held = []
        for send in (send_large, lambda: ask(server)):
            held.append(pool.submit(send))
            assert backend.reached.acquire(timeout=WAIT)
        assert send_large().status_code == 429
        backend.go.set()
        assert [each.result().status_code for each in held] == [200, 200]
        assert send_large().status_code == 200


def test_a_client_that_stops_reading_is_dropped_and_its_work_ends(tokenizer, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.1)
    ended = threading.Event()

    class Endless(ScriptedBackend):
        async def _play(self, script):
            try:
                while True:
                    yield Chunk([Token(100, -1.0, [(100, -1.0)] * 20)], 0)
                    await asyncio.sleep(0)
            finally:
                ended.set()

    with (
        serving({"m": language_model(tokenizer, Endless())}) as server,
        server.leaving("chat/completions", **BODY, stream=True, logprobs=True),
    ):
        assert ended.wait(WAIT)


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"", b""),
        (b"POST /v1/completions HTTP/1.1\r\nHost: loc", b""),
        (b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{", b""),
        (
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999\r\n\r\n",
            b"HTTP/1.1 413",
        ),
        (b"GET /health HTTP/1.1\r\nCookie: " + b"a" * 2**16, b"HTTP/1.1 400"),
    ],
    ids=["nothing", "half a header", "half a body", "a huge length", "a huge header"],
)
def test_a_request_that_never_ends_is_dropped(tokenizer, monkeypatch, sent, answer):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.3)
    with (
        serving({"m": language_model(tokenizer)}) as server,
        socket.create_connection(("127.0.0.1", httpx2.URL(server.url).port), WAIT) as connection,
    ):
        connection.sendall(sent)
        assert connection.recv(12) == answer


def test_a_slow_reply_is_not_taken_for_a_stalled_client(tokenizer, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.1)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.1)
    monkeypatch.setattr(streaming, "HEADER_WAIT_SECONDS", 0)
    with serving({"m": language_model(tokenizer, Held("queued"))}, request_timeout=0.6) as server:
        assert "deadline_exceeded" in ask(server, stream=True).text


def test_a_signal_stops_admitting_and_lets_a_stream_finish(tmp_path):
    flags = ["--upstream-kind", "openai", "--log-format", "json"]
    with (
        MockOpenAi() as upstream,
        (tmp_path / "log").open("w") as log,
        launched("m", "--upstream", upstream.url, *flags, stderr=log) as server,
        server.leaving("models") as idle,
    ):
        upstream.pieces = [{"content": "Half"}, go := threading.Event(), {"content": " and half"}]
        assert idle.recv(12) == b"HTTP/1.1 405"
        with server.http.stream("POST", "/v1/chat/completions", json=BODY | {"stream": True}) as r:
            server.process.send_signal(signal.SIGTERM)
            while idle.recv(4096):  # Idle connections close once the listener has.
                pass
            with pytest.raises(httpx2.ConnectError):
                ask(server)
            go.set()
            assert " and half" in r.read().decode()
        assert server.process.wait(WAIT) == 0
    entries = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    assert (entries[-1]["message"], entries[-1]["completion_tokens"]) == ("ok", 2)
