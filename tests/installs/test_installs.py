"""Each way to install, in a new environment and used from another folder: `make test-installs`."""

import shutil
import subprocess
import sys
import venv
from contextlib import chdir
from pathlib import Path

import pytest

from gateway.http.pages import FILES
from tests.support.models import MINILM, SMOLLM
from tests.support.servers import launched

ROOT = Path(__file__).parents[2]
FRANCE = "What is the capital of France?"


def wheel(project, folder):
    """Built from the source distribution, which must then be whole too."""
    subprocess.check_call([sys.executable, "-m", "build", "--outdir", folder, project])
    return next(folder.glob("*.whl"))


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(home := tmp_path / "venv", with_pip=True)

    def run(requirement):
        pinned = ["--constraint", ROOT / "constraints.txt"]
        subprocess.check_call([home / "bin/pip", "install", "--quiet", *pinned, requirement])
        return home / "bin"

    with chdir(tmp_path):
        yield run
    shutil.rmtree(home)  # With CUDA's libraries, it takes gigabytes.


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_server(install, tmp_path, source):
    programs = install(wheel(ROOT, tmp_path) if source == "wheel" else f"git+{ROOT.as_uri()}")
    with launched(SMOLLM, MINILM, program=programs / "logitgate") as server:
        assert server.say(FRANCE, guided_regex="Paris|Rome", temperature=0) == "Paris"
        ranking = server.ok("rerank", query=FRANCE, documents=["Cats purr.", "Paris is France's."])
        assert ranking["results"][0]["index"] == 1
        assert {server.http.get(path).status_code for path in FILES} == {200}


def test_the_langchain_package_needs_no_torch(install, tmp_path):
    python = install(wheel(ROOT / "integrations/langchain", tmp_path)) / "python"
    program = f"""
import importlib.util, sys
from langchain_logitgate import ChatLogitgate
model = ChatLogitgate(base_url=sys.argv[1], temperature=0, guided_choice=["Paris", "Rome"])
print(model.invoke("{FRANCE}").text, *map(importlib.util.find_spec, ["torch", "gateway"]))
"""
    with launched(SMOLLM) as server:
        output = subprocess.check_output([python, "-c", program, server.url], text=True)
    assert output == "Paris None None\n"
