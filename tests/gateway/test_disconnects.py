"""When a client leaves, its work stops and its cache becomes evictable."""

import json
import queue
import socket
import threading

import pytest

from tests.support.engines import is_idle, spied
from tests.support.models import load_backend, save_tiny
from tests.support.scripted import language_model
from tests.support.servers import serving

PATIENCE = 30


@pytest.fixture(scope="module")
def stage(loader, tokenizer, tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("llama"), "llama", vocab_size=len(tokenizer))
    runner = load_backend(loader, folder).engine.runner
    backend, spy = spied(loader, runner, capacity=512, step_tokens=10, running=1)
    with serving({"tiny": language_model(tokenizer, backend)}) as server:
        yield server, backend, spy


def send(server, **body):
    return server.leaving("completions", ignore_eos=True, **body)


@pytest.mark.parametrize("extra", [{}, {"stream": True}, {"stream": True, "n": 2}], ids=str)
@pytest.mark.parametrize(
    ("moment", "passes"), [("queued", 1), ("in prefill", 2), ("in mid-reply", 8)]
)
def test_a_client_leaves(stage, loader, monkeypatch, request, moment, passes, extra):
    server, backend, spy = stage
    held, resume, posted = threading.Event(), threading.Event(), queue.Queue()
    post = backend._loop._post

    def watched_post(action):
        post(action)
        posted.put(getattr(action, "func", action).__name__)

    def await_posts(name, count):
        while count:
            count -= posted.get(timeout=PATIENCE) == name

    def hold(batch):
        if len(spy.batches) == passes:
            held.set()
            resume.wait(PATIENCE)

    monkeypatch.setattr(backend._loop, "_post", watched_post)
    spy.batches.clear()
    spy.before_forward = hold
    salt, jobs, ahead = request.node.name, extra.get("n", 1), moment == "queued"

    with send(server, prompt=[5], max_tokens=3, cache_salt=salt) if ahead else socket.socket():
        assert not ahead or held.wait(PATIENCE)
        with send(server, prompt=[9] * 50, cache_salt=salt, **extra):
            assert held.wait(PATIENCE)
            await_posts("_add", jobs + ahead)
        await_posts("_remove", jobs)
        resume.set()
        await_posts("_remove", ahead)

    assert is_idle(loader, backend.engine)
    assert len(spy.batches) == (3 if ahead else passes)
    computed = backend.engine.scheduler.cache.match(salt, [9] * 50)
    assert len(computed) == (0 if ahead else min(50, 10 * passes))


def test_a_stream_that_outlasts_shutdown_ends_with_an_error(stage, loader, tokenizer):
    backend, _ = spied(loader, stage[2].inner)
    body = {"prompt": [5], "ignore_eos": True, "stream": True}
    with (
        serving({"tiny": language_model(tokenizer, backend)}, shutdown_grace=0) as server,
        server.http.stream("POST", "/v1/completions", json=body) as response,
    ):
        server.runner.should_exit = True
        *_, last, done = filter(None, response.iter_lines())
    assert "engine has stopped" in json.loads(last.removeprefix("data: "))["error"]["message"]
    assert done == "data: [DONE]"
