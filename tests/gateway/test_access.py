"""Keys, web pages, and what one key or the log may learn of a prompt."""

import json
import logging

import pytest

from gateway.cli.main import main
from gateway.cli.settings import with_filed_keys
from gateway.http import pages
from gateway.http.access import OPEN_PATHS
from schemas.config import Settings
from schemas.errors import SetupError
from tests.support.models import save_tiny
from tests.support.relayed import MockOpenAi
from tests.support.scripted import ScriptedBackend, language_model
from tests.support.servers import serving, user
from tests.support.upstreams import gateway

ALICE, BOB = ({"Authorization": f"Bearer {key}"} for key in ("alices-key", "bobs-key"))
KEYS = ["alices-key", "bobs-key"]


@pytest.fixture(scope="module")
def model(tokenizer):
    return language_model(tokenizer)


@pytest.fixture(scope="module")
def locked(model):
    with serving({"m": model}, api_key=KEYS, allowed_origins="https://app.example") as server:
        yield server


def ask(server, headers, **fields):
    body = {"messages": user("a"), **fields}
    return server.http.post("/v1/chat/completions", json=body, headers=headers)


def test_every_route_needs_a_key_unless_it_is_named(locked):
    paths = locked.http.get("/openapi.json").json()["paths"]
    assert "/metrics" in paths
    for path, methods in {**paths, "/a/future/route": ["get"], "/health/": ["get"]}.items():
        for method in methods:
            assert (locked.http.request(method, path).status_code == 401) == (
                path not in OPEN_PATHS
            ), path


def test_the_pages_files_are_open_and_nothing_beside_them(locked, caplog):
    caplog.set_level(logging.INFO, "gateway")
    for path in pages.FILES:
        response = locked.http.get(path)
        assert response.status_code == 200, path
        assert response.headers["content-security-policy"].startswith("default-src 'none'")
        assert response.headers["x-content-type-options"] == "nosniff"
        again = locked.http.get(path, headers={"If-None-Match": response.headers["etag"]})
        assert again.status_code == 304
    assert [each for each in caplog.records if getattr(each, "fields", {}).get("route")] == []
    for path in ("/playground/", "/playground/%2e%2e/app.py", "/docs/redoc.standalone.js"):
        assert locked.http.get(path).status_code == 401
        assert locked.http.get(path, headers=ALICE).status_code == 404


@pytest.mark.parametrize(
    ("header", "status"),
    [
        *(("Bearer alices-key", 200), ("bearer  bobs-key", 200), ("Bearer alices", 401)),
        *(("Basic alices-key", 401), ("alices-key", 401), ("Bearer", 401), (b"Bearer \xff", 401)),
    ],
)
def test_only_a_whole_key_passes(locked, header, status):
    assert ask(locked, {"Authorization": header}).status_code == status


def test_an_allowed_page_gets_its_preflight_and_can_read_a_refusal(locked):
    def preflight(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return locked.http.options("/v1/chat/completions", headers=headers).status_code

    assert (preflight("https://app.example"), preflight("https://other.example")) == (200, 400)
    refused = ask(locked, {"Origin": "https://app.example"})
    assert refused.status_code == 401
    assert refused.headers["access-control-allow-origin"] == "https://app.example"


def test_with_no_key_other_pages_and_names_are_refused(model):
    allowed = {"allowed_origins": "HTTPS://App.example:443/", "allowed_hosts": "llm,*.corp.example"}
    with serving({"m": model}, **allowed) as server:
        passing = [
            *({"Origin": server.url}, {"Origin": "https://app.example"}, {"Host": "LLM:8000"}),
            *({"Host": "a.corp.example"}, {"Host": "[::1]:80"}, {"Host": "localhost"}),
        ]
        refused = [
            *({"Origin": "https://other.example"}, {"Origin": "null"}),
            *({"Origin": "http://127.0.0.1:1"}, {"Host": "localhost.other.example"}),
            {"Host": "other.example", "Origin": "http://other.example"},
        ]
        assert [ask(server, each).status_code for each in passing] == [200] * 6
        assert [ask(server, each).status_code for each in refused] == [403] * 5


def test_listening_beyond_loopback_needs_a_key_or_leave(capsys):
    command = ["serve", "/no/such/model", "--host", "0.0.0.0", "--port", "0"]
    for flags in ([], ["--allow-no-key"], ["--api-key", "k"]):
        assert main([*command, *flags]) == 1
        assert ("--allow-no-key" in capsys.readouterr().err) == (not flags)


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        (b"\xef\xbb\xbf# ours\r\none \r\n\r\ntwo", ["flag", "one", "two"]),
        (b"# none yet\n", "holds no key"),
        (b"one\nse cret\n", "keys:2: a key must be"),
    ],
)
def test_a_key_file(tmp_path, content, keys):
    (path := tmp_path / "keys").write_bytes(content)
    settings = Settings(api_key="flag", api_key_file=str(path))
    if isinstance(keys, list):
        assert with_filed_keys(settings).api_key == keys
    else:
        with pytest.raises(SetupError, match=keys):
            with_filed_keys(settings)


def test_keys_share_no_cached_prompt(loader, tokenizer, tmp_path):
    folder = save_tiny(tmp_path, "llama", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    question = {"type": "predicate", "instructions": "Is it?"}
    bodies = {
        "chat/completions": {"messages": user("secret " * 20), "max_tokens": 1},
        "completions": {"prompt": "secret " * 20, "max_tokens": 1},
        "decisions": {"input": "secret " * 20, "questions": [question], "prompt_cache_key": "k"},
    }
    with gateway(loader, str(folder), api_key=KEYS, readout="likelihood") as server:

        def cached(route, headers, salt):
            body = bodies[route] | {"cache_salt": salt}
            usage = server.http.post(f"/v1/{route}", json=body, headers=headers).json()["usage"]
            details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
            return details["cached_tokens"] > 0

        for route in bodies:
            assert [cached(route, who, route) for who in (ALICE, BOB, ALICE)] == [0, 0, 1], route


def test_keys_share_no_compiled_grammar(locked, model):
    for who in (ALICE, BOB, ALICE):
        ask(locked, who, guided_grammar='root ::= "a" | "b"')
    first, other, again = (each.grammar for each in model.backend.generations[-3:])
    assert first == again != other


def test_a_relay_hides_its_upstreams_cache_hits_from_several_keys(loader):
    with MockOpenAi() as upstream:
        for keys, cached in ((KEYS[:1], 2), (KEYS, 0)):
            with gateway(loader, "m", upstream=[upstream.url], api_key=keys) as server:
                usage = ask(server, ALICE).json()["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == cached


def test_the_log_has_a_line_for_each_request_and_no_text_of_it(tokenizer, caplog):
    backend = ScriptedBackend()
    caplog.set_level(logging.INFO, "gateway")
    with serving({"m": language_model(tokenizer, backend)}, api_key=KEYS) as server:
        ask(server, BOB, messages=user("SECRET"))
        ask(server, BOB, model="SECRET")
        ask(server, BOB | {"x-request-id": "SECRET id"}, SECRET=1)
        ask(server, {"Authorization": "Bearer SECRET"})
        server.http.get("/SECRET?SECRET", headers=BOB)
        backend.script = [KeyError("SECRET")]
        failed = ask(server, BOB | {"x-request-id": "mine-1"})
    lines = [each.fields for each in caplog.records if hasattr(each, "fields")]
    assert [line["status"] for line in lines] == [200, 404, 400, 401, 404, 500]
    assert (lines[0]["key"], lines[0]["completion_tokens"]) == (2, 1)
    assert "mine-1 failed with KeyError" in caplog.text
    assert failed.headers["x-request-id"] == "mine-1"
    written = json.dumps(lines) + "".join(each.getMessage() for each in caplog.records)
    assert "SECRET" not in written
    assert "bobs-key" not in written


@pytest.mark.parametrize("is_trusted", [False, True])
def test_a_checkpoints_code_runs_only_when_it_is_trusted(
    loader, tokenizer, tmp_path, monkeypatch, is_trusted
):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", f"{tmp_path}/cache")
    save_tiny(folder := tmp_path / "own", "llama", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    (folder / "own.py").write_text(
        "import pathlib\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class OwnConfig(LlamaConfig): model_type = 'own'\n"
        "class OwnForCausalLM(LlamaForCausalLM): config_class = OwnConfig\n"
    )
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config |= {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    if is_trusted:
        with gateway(loader, str(folder), trust_remote_code=True) as server:
            assert server.chat(max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
    else:
        with pytest.raises(SetupError, match="--trust-remote-code"), gateway(loader, str(folder)):
            pass
    assert (tmp_path / "ran").exists() == is_trusted


def test_a_client_that_offers_http2_is_answered_in_http1(locked):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
    assert [ask(locked, ALICE | offer).status_code for _ in "ab"] == [200, 200]
