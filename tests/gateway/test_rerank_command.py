import io
import json

import pytest

from gateway.cli.main import main
from tests.support.commands import failure, write_rows
from tests.support.models import MINILM

BERLIN, CATS = "How many people live in Berlin?", "What do cats eat?"
ROWS = [
    {"query": BERLIN, "document": "Berlin is well known for its museums."},
    {"query": CATS, "document": "Cats eat meat and fish.", "id": "fish", "source": "wiki"},
    {"query": CATS, "document": "Trains run on rails."},
    {"query": BERLIN, "document": "Berlin had a population of 3,520,031 in 2019."},
    {"query": BERLIN, "document": "Berlin is well known for its museums."},
]


def lines(text):
    return list(map(json.loads, text.splitlines()))


def test_a_local_model_and_a_server_give_the_same_rows(server, tmp_path, monkeypatch, capsys):
    source, target = write_rows(tmp_path / "in.jsonl", ROWS), tmp_path / "out.jsonl"
    files = ["--input-jsonl", source, "--output-jsonl", str(target)]
    assert main(["rerank", "--model", MINILM, "--dtype", "float32", "--return-margin", *files]) == 0
    local = lines(target.read_text())
    assert [row["id"] for row in local] == [0, "fish", 2, 3, 4]
    assert (local[1]["source"], local[3]["margin"]) == ("wiki", pytest.approx(8.403, abs=1e-3))
    assert "5/5" in capsys.readouterr().err

    monkeypatch.setattr(
        "sys.stdin", io.TextIOWrapper(io.BytesIO((tmp_path / "in.jsonl").read_bytes()))
    )
    assert main(["rerank", "--url", server.url, "--batch-size", "1"]) == 0
    remote = lines(capsys.readouterr().out)
    assert [row["score"] for row in remote] == pytest.approx(
        [row["score"] for row in local], abs=1e-4
    )
    assert "margin" not in remote[0]


def test_top_k_keeps_the_best_of_each_query(server, tmp_path, capsys):
    source = write_rows(tmp_path / "in.jsonl", [*ROWS[:4], {"query": BERLIN, "document": "Rails."}])
    assert (
        main(["rerank", "--url", f"{server.url}/v1", "--input-jsonl", source, "--top-k", "2"]) == 0
    )
    assert [row["id"] for row in lines(capsys.readouterr().out)] == [3, 0, "fish", 2]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"query": "q"}, "`document`"),
        ({"query": 7, "document": "d"}, "`query`"),
        ({"query": "q", "document": "d", "Instructions": "x"}, "did you mean `instruction`"),
        ({"query": "q", "document": "d", "instrcution": "x"}, "did you mean `instruction`"),
        (["q", "d"], "the row: must be a JSON object"),
    ],
)
def test_a_bad_row_is_named_before_any_model_loads(tmp_path, capsys, row, cause):
    source = write_rows(tmp_path / "in.jsonl", [ROWS[0], row])
    message = failure(capsys, "rerank", "--model", str(tmp_path), "--input-jsonl", source)
    assert f"{source}:2: " in message
    assert cause in message


def test_a_refused_row_is_named_and_the_output_stays(server, tmp_path, capsys):
    source = write_rows(
        tmp_path / "in.jsonl", [ROWS[0], {"query": BERLIN, "document": "a " * 60_000}]
    )
    (target := tmp_path / "out.jsonl").write_text("earlier")
    arguments = [
        "rerank",
        "--url",
        server.url,
        "--input-jsonl",
        source,
        "--output-jsonl",
        str(target),
    ]
    message = failure(capsys, *arguments)
    assert (f"{source}:2: " in message, "Set --document-max-length" in message) == (True, True)
    assert target.read_text() == "earlier"
    assert main([*arguments, "--document-max-length", "50"]) == 0
    assert len(lines(target.read_text())) == 2


def test_a_rows_own_fields_are_copied_but_not_its_old_figures(server, tmp_path, capsys):
    own = {"introduction": "a", "instructor": "b", "score": 7, "margin": 7}
    source = write_rows(tmp_path / "in.jsonl", [ROWS[0] | own])
    assert main(["rerank", "--url", server.url, "--input-jsonl", source]) == 0
    kept = {"id": 0, "introduction": "a", "instructor": "b"}
    score = pytest.approx(0.01312, abs=1e-4)
    assert lines(capsys.readouterr().out) == [ROWS[0] | kept | {"score": score}]
