"""The manual's snippets and the examples run, its links hold, and it leaves out no name."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from backends.checkpoint import fetch_tokenizer, load_tokenizer
from gateway.cli.main import main
from schemas.chat import ChatRequest
from schemas.completions import CompletionRequest
from schemas.config import DEFAULT_MODELS, Settings
from schemas.embeddings import EmbeddingRequest
from schemas.openai_decisions import DecisionRequest
from schemas.rerank import RerankRequest
from schemas.systemone import SystemOneRequest
from tests.support.models import SMOLLM
from tests.support.puppet import Puppet
from tests.support.servers import COMMAND, launched, serving

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def curls(text):
    return re.findall(r"^curl .*?'$", "".join(blocks(text, "sh")), re.DOTALL | re.MULTILINE)


def at(server, snippet):
    return re.sub(r"(http://127\.0\.0\.1|localhost):8000", server.url, snippet)


def reply_to(server, curl):
    command = f"{at(server, curl)} --silent --fail-with-body"
    return json.loads(subprocess.check_output(command, shell=True))


def example(server, name, *arguments):
    environment = os.environ | {"LOGITGATE_BASE_URL": f"{server.url}/v1"}
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.check_output(command, env=environment, text=True)


@pytest.fixture(scope="module")
def server():
    with launched(*DEFAULT_MODELS, "sentence-transformers/all-MiniLM-L6-v2") as running:
        yield running


def test_the_readme_shows_the_real_reply(server):
    text = README.read_text()
    shown, (real,) = json.loads(*blocks(text, "json")), reply_to(server, *curls(text))["choices"]
    # The shown reply is from bfloat16, and another processor may run float32.
    for given, printed in zip(
        real.pop("choice_logprobs"), shown.pop("choice_logprobs"), strict=True
    ):
        assert given["choice"] == printed["choice"]
        assert given["logprob"] == pytest.approx(printed["logprob"], abs=0.25)
        assert given["probability"] == pytest.approx(printed["probability"], abs=0.02)
    assert real == shown


@pytest.mark.parametrize("curl", curls(MANUAL), ids=lambda curl: curl.split()[1])
def test_each_request_is_answered(server, curl):
    assert {"choices", "answers", "results", "data"} & set(reply_to(server, curl))


def test_each_program_runs(server):
    programs = ([sys.executable, "-c", at(server, code)] for code in blocks(MANUAL, "python"))
    outputs = [subprocess.check_output(program, text=True) for program in programs]
    assert outputs == ["Paris\n", "name='Ann' age=34\n"]


def test_the_readmes_commands():
    lines = re.findall(r"^\.venv/bin/logitgate (.*)", README.read_text(), re.MULTILINE)
    (serve, *models), generate = map(shlex.split, lines)
    assert subprocess.check_output([COMMAND, *generate]).strip()
    with launched(*models) as server:
        assert serve == "serve"
        assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == models


def test_triage(server):
    teams = [line[:9].strip() for line in example(server, "triage.py").splitlines()]
    assert teams == ["billing", "shipping", "accounts", "a person"]


def test_reasoning(server, loader):
    assert "It thought for 0 tokens" in example(server, "reasoning.py")
    puppet = Puppet(loader, load_tokenizer(fetch_tokenizer(SMOLLM)), "qwen3")
    question = re.search(r'QUESTION = "(.*)"', (ROOT / "examples/reasoning.py").read_text())[1]
    thought = "<think>\none two three\nfour five six\nseven"
    puppet.rehearse(thought, "No", messages=[{"role": "user", "content": question}])
    with serving({"thinker": puppet.model}) as thinker:
        assert example(thinker, "reasoning.py", "4").splitlines() == [
            "one two three",
            "Yes: 0.00",
            "No: 1.00",
            "It thought for 4 tokens, on a budget of 4.",
        ]


@pytest.mark.parametrize("text", blocks(MANUAL, "toml"))
def test_each_configuration_is_valid(text):
    assert Settings.model_validate(tomllib.loads(text)).models


def test_every_setting_is_in_the_reference():
    text = (ROOT / "docs/configuration.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in text] == []


@pytest.mark.parametrize(
    "command", ["serve", "generate", "decide", "calibrate", "rerank", "bench", "soak"]
)
def test_every_flag_is_described(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"^  --([a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    others = (flag for flag in flags if flag.replace("-", "_") not in Settings.model_fields)
    assert flags
    assert [flag for flag in others if f"--{flag}" not in MANUAL] == []


@pytest.mark.parametrize(
    "request_type",
    [
        ChatRequest,
        CompletionRequest,
        DecisionRequest,
        EmbeddingRequest,
        RerankRequest,
        SystemOneRequest,
    ],
)
def test_every_request_field_is_described(request_type):
    names = [*request_type.model_fields, *request_type.aliases, *request_type.harmless]
    assert [name for name in names if not re.search(rf"`{name}\b", MANUAL)] == []


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CONTRIBUTING.md", *ROOT.glob("integrations/*/README.md")]
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
