"""What the real server tells of itself."""

import re

from gateway.cli.main import main
from tests.support.models import MINILM, SMOLLM
from tests.support.relayed import MockOpenAi
from tests.support.servers import contents, user
from tests.support.upstreams import gateway


def test_the_counters_agree_with_the_replies(server):
    names = ("prompt_tokens_total", "cached_tokens_total", "completion_tokens_total")
    names += ("time_to_first_token_seconds_count", "queue_time_seconds_count")
    names += ("time_between_tokens_seconds_count", "jumped_tokens_total")
    before = [server.metric(name, model=SMOLLM) for name in names]
    ask = {"messages": user("Count to ten."), "max_tokens": 6, "temperature": 0}
    streams = [server.events(**ask, stream_options={"include_usage": True}) for _ in "ab"]
    usages = [events[-1]["usage"] for events in streams]
    pieces = sum(bool(text) for events in streams for text in contents(events))
    usages.append(server.chat(guided_regex="alpha beta gamma|omega psi chi")["usage"])
    after = [server.metric(name, model=SMOLLM) for name in names]
    read, cached, written, firsts, queued, gaps, jumped = map(
        float.__sub__, after, before, strict=True
    )
    assert read == sum(each["prompt_tokens"] for each in usages)
    assert cached == sum(each["prompt_tokens_details"]["cached_tokens"] for each in usages) > 0
    assert written == sum(each["completion_tokens"] for each in usages)
    assert (firsts, queued, gaps) == (3, 3, pieces - 2)
    assert jumped == usages[-1]["completion_tokens"] - 1
    assert server.metric("cache_tokens", state="reusable") > 0


def test_a_reranker_counts_its_tokens_and_tells_its_times(server):
    before = server.metric("prompt_tokens_total", model=MINILM)
    response = server.post("rerank", query="a", documents=["b"])
    tokens = server.metric("prompt_tokens_total", model=MINILM) - before
    assert tokens == response.json()["usage"]["total_tokens"]
    assert re.findall(r"(\w+);dur=[\d.]+", response.headers["server-timing"]) == [
        *("prepare", "queue", "total")
    ]


def test_each_replica_shows_its_health(loader):
    with MockOpenAi() as up, MockOpenAi() as down:
        down.kill()
        with gateway(loader, "m", upstream=[up.url, down.url]) as server:
            assert server.post("chat/completions", messages=user("a")).is_success
            assert [server.metric("upstream_up", replica=each) for each in "12"] == [1, 0]


def test_the_soak_finds_a_server_that_fails(loader, capsys, monkeypatch):
    monkeypatch.setattr("gateway.bench.soak._MIX", {"prefill": 1})
    monkeypatch.setattr("gateway.bench.soak._LEAVING_SHARE", 0)
    monkeypatch.setattr("gateway.cli.soak._ALLOWED_GROWTH", 1)
    with MockOpenAi() as upstream, gateway(loader, "m", upstream=[upstream.url]) as server:
        command = ["soak", "--url", server.url, "--seconds", "1", "--clients", "2"]
        assert main(command) == 0
        upstream.finish_reason = "error"
        assert main(command) == 1
    assert "chat/completions answered 502" in capsys.readouterr().err
