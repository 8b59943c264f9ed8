"""How much the gateway asks of an engine, and within which limits."""

import logging
import re

import pytest
from aiohttp import web

from backends.checkpoint import fetch_tokenizer, load_tokenizer
from gateway.loading import language
from tests.support.models import SMOLLM
from tests.support.servers import user
from tests.support.sglang_types import api_types, check
from tests.support.upstreams import MockSglang, MockVllm, gateway


@pytest.fixture
def mock(local):
    tokenizer = load_tokenizer(fetch_tokenizer(SMOLLM))
    return lambda kind: kind(tokenizer, local.registry.models[SMOLLM].backend)


class SmallPool(MockSglang):
    pool_tokens = 60


class RustFrontEnd(SmallPool):
    async def _server_info(self, _):
        info = {"max_total_num_tokens": self.pool_tokens, "num_reserved_tokens": 4}
        if api_types():
            check("GetServerInfoResponse", info)
        return info


class BehindProxy(MockSglang):
    async def _server_info(self, _):
        raise web.HTTPNotFound


@pytest.mark.parametrize(
    ("kind", "limit"), [(SmallPool, 54), (RustFrontEnd, 50), (BehindProxy, 506)]
)
def test_sglangs_limit_is_the_smaller_of_its_context_and_its_pool(loader, mock, kind, limit):
    with mock(kind) as upstream, gateway(loader, SMOLLM, upstream=[upstream.url]) as server:
        reply = server.ok("chat/completions", messages=user("Hi"), temperature=0)
        (card,) = server.http.get("/v1/models").json()["data"]
    assert reply["choices"][0]["message"]["content"]
    (body,) = upstream.bodies
    assert len(body["input_ids"]) + body["sampling_params"]["max_new_tokens"] == limit
    assert card["max_model_len"] == limit


def test_an_end_token_that_sglang_doesnt_know_is_warned_of(loader, mock, monkeypatch, caplog):
    with mock(MockSglang) as upstream, caplog.at_level(logging.WARNING):
        with gateway(loader, SMOLLM, upstream=[upstream.url]):
            assert "eos_token_id" not in caplog.text
        monkeypatch.setattr(language, "stop_tokens", lambda *_: frozenset({0, 2}))
        with gateway(loader, SMOLLM, upstream=[upstream.url]):
            assert "Add [0] to eos_token_id" in caplog.text


@pytest.mark.skipif(api_types() is None, reason="SGLANG_API_TYPES is not set")
def test_sglangs_types_catch_a_wrong_request():
    with pytest.raises(ValueError, match="unknown field"):
        check("GenerateRequest", {"sampling_params": {"max_tokens": 1}})
    with pytest.raises(AssertionError, match="has no"):
        check("GenerateRequest", {"prompt": [1]})


@pytest.mark.parametrize(("jumps", "calls"), [(True, 2), (False, 1)])
def test_jump_forward_decides_whether_forced_text_is_skipped(loader, mock, jumps, calls):
    pattern = f"[ab]{' and so on' * 8} [cd]"
    with (
        mock(MockVllm) as upstream,
        gateway(loader, SMOLLM, upstream=[upstream.url], jump_forward=jumps) as server,
    ):
        reply = server.ok("completions", prompt="Go:", guided_regex=pattern, max_tokens=99)
    assert re.fullmatch(pattern, reply["choices"][0]["text"])
    assert len(upstream.bodies) == calls


def scores(server, options):
    ask = {"prompt": "Which?", "guided_choice": options, "choice_logprobs": True}
    (choice,) = server.ok("completions", **ask)["choices"]
    return [each["logprob"] for each in choice["choice_logprobs"]]


@pytest.mark.parametrize("kind", [MockVllm, MockSglang])
def test_a_trie_takes_one_request_to_fill_the_cache_and_one_for_the_rest(loader, local, mock, kind):
    options = ["no", "not at all", "not sure", "yes, of course"]
    with mock(kind) as upstream, gateway(loader, SMOLLM, upstream=[upstream.url]) as server:
        assert scores(server, options) == pytest.approx(scores(local, options), abs=0.01)
    assert len(upstream.bodies) == 2


def test_a_wide_trie_is_cut_to_what_vllm_takes(loader, local, mock):
    with mock(MockVllm) as upstream, gateway(loader, SMOLLM, upstream=[upstream.url]) as server:
        words = (text.decode("latin-1") for text in local.registry.models[SMOLLM].vocabulary.ids)
        options = [word for word in words if re.fullmatch(" [a-z]{4}", word)][:140]
        assert scores(server, options) == pytest.approx(scores(local, options), abs=0.01)
    assert [len(body["prompt"]) for body in upstream.bodies] == [1, 32, 32, 32, 32, 13]
