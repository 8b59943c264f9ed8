"""The README's snippets and the example program, run as a user would."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2]


@pytest.fixture
def run(server, monkeypatch, tmp_path):
    monkeypatch.setenv("LOGITGATE_BASE_URL", server["base_url"])
    return lambda *words: subprocess.check_output([sys.executable, *words], text=True, cwd=tmp_path)


def test_the_readme(run):
    snippets = re.findall(r"```python\n(.*?)```", (PACKAGE / "README.md").read_text(), re.DOTALL)
    output = run("-c", "\n".join(snippets))
    assert output.startswith("Paris\nParis 0.")
    assert "name='Ann' age=34" in output
    assert "Berlin has 3.5 million people. {'relevance_score': " in output
    assert "To billing: I was charged twice." in output


def test_reranking_finds_the_page_that_keywords_rank_low(run):
    output = run(PACKAGE.parents[1] / "examples" / "retrieval.py")
    keywords, reranked, answer = output.split("\n", 2)
    assert not keywords.startswith("By keywords: refunds")
    assert reranked.startswith("Reranked: refunds")
    assert "working days" in answer
