import asyncio
import io
import json
import math
import random
import re

import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM

from gateway.cli.main import main
from gateway.decisions.calibration import Outcome, fit_temperature, measure
from gateway.decisions.decider import Decider
from gateway.decisions.trials import Labelled, hold_out
from schemas.errors import BackendError, SetupError
from tests.support.commands import failure, write_rows
from tests.support.decisions import QUESTIONS, STATE, decide, load, save_chat_model, shares


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


def example(number, **labels):
    labels = {"team": "billing", "refund": number % 2 == 0, "mood": number % 3} | labels
    return {"state": f"Ticket {number}", "questions": QUESTIONS, "labels": labels}


def test_decide_answers_both_formats_in_order(folder, monkeypatch, capsys):
    rows = [
        {"id": "first", "state": STATE, "questions": QUESTIONS},
        {"id": 2, "state": "a" * 5000, "questions": QUESTIONS},
        {
            "input": STATE,
            "questions": [
                {"type": "predicate", "instructions": QUESTIONS["refund"]["instructions"]}
            ],
        },
    ]
    text = "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert main(["decide", "--model", folder, "--dtype", "float32"]) == 1
    out, err = capsys.readouterr()
    first, refused, last = map(json.loads, out.splitlines())
    assert (first["id"], refused["id"], refused["error"]["code"]) == (
        "first",
        2,
        "max_tokens_exceeded",
    )
    assert last["answers"][0]["probability"] == pytest.approx(
        first["answers"]["refund"]["noul"], abs=1e-4
    )
    assert "<stdin>:3: " in err
    assert "3/3" in err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{oops", "not valid JSON"),
        ("[", "at column 1. Each line must"),
        ("[]", "the row"),
        ('{"state": ""}', "`questions`"),
    ],
)
def test_a_bad_row_is_named_before_any_model_loads(tmp_path, capsys, line, cause):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"state": "", "questions": QUESTIONS}) + f"\n\n{line}\n")
    files = "--input-jsonl", str(source), "--output-jsonl", str(target)
    message = failure(capsys, "decide", "--model", str(tmp_path), *files)
    assert f"{source}:3: " in message
    assert cause in message


def test_a_row_that_the_backend_fails_on_loses_no_other(folder, tmp_path, monkeypatch, capsys):
    read = Decider.read

    async def failing(self, inquiry, name):
        if inquiry.state == "bad":
            raise BackendError("The forward pass failed.")
        return await read(self, inquiry, name)

    monkeypatch.setattr(Decider, "read", failing)
    rows = [{"state": state, "questions": QUESTIONS} for state in ("bad", "good")]
    source = write_rows(tmp_path / "in.jsonl", rows)
    assert main(["decide", "--model", folder, "--input-jsonl", source]) == 1
    bad, good = map(json.loads, capsys.readouterr().out.splitlines())
    assert (bad["error"]["type"], list(good["answers"])) == ("server_error", list(QUESTIONS))


def test_a_failed_run_leaves_the_output_as_it_was(tmp_path, capsys):
    source = write_rows(tmp_path / "in.jsonl", [{"state": "", "questions": QUESTIONS}])
    (target := tmp_path / "out.jsonl").write_text("earlier")
    files = "--input-jsonl", source, "--output-jsonl", str(target)
    assert "config.json" in failure(capsys, "decide", "--model", str(tmp_path), *files)
    assert (target.read_text(), len(list(tmp_path.iterdir()))) == ("earlier", 2)


async def test_calibrate_writes_a_file_that_serve_applies(loader, folder, tmp_path, capsys):
    source, path = write_rows(tmp_path / "in.jsonl", map(example, range(12))), tmp_path / "fit.json"
    arguments = ["calibrate", "--model", folder, "--input-jsonl", source, "--output", str(path)]
    assert await asyncio.to_thread(main, arguments) == 0
    assert (
        len(re.findall(r"(likelihood|letters) +(choice|noul|score) +6 ", capsys.readouterr().out))
        == 6
    )
    with Image.open(tmp_path / "fit.png") as diagram:
        assert diagram.width > 500
    fit = json.loads(path.read_text())
    readout = fit["readout"]

    raw = shares((await decide(load(loader, folder), readout=readout))["answers"])
    reply = await decide(load(loader, folder, calibration=[str(path)]))
    fitted = shares(reply["answers"])
    before, after = (math.log(each["mood", "0"] / each["mood", "1"]) for each in (raw, fitted))
    assert reply["readout"] == readout
    temperatures = fit["temperatures"]["readouts"][readout]
    assert after == pytest.approx(before / temperatures["score"], rel=1e-2)

    tuned = AutoModelForCausalLM.from_pretrained(save_chat_model(tmp_path / "tuned"))
    torch.nn.init.normal_(tuned.model.layers[1].self_attn.v_proj.weight)
    tuned.save_pretrained(tmp_path / "tuned")
    with pytest.raises(SetupError, match="made for other weights"):
        load(loader, str(tmp_path / "tuned"), calibration=[str(path)])


def calibrating(model, tmp_path, question, label, **fields):
    """The command, for ten examples with one question."""
    shared = {"questions": {"q": question}, "labels": {"q": label}} | fields
    rows = [{"state": f"Ticket {number}"} | shared for number in range(10)]
    return ["calibrate", "--model", model, "--input-jsonl", write_rows(tmp_path / "in", rows)]


def test_calibrate_drops_a_readout_that_cannot_take_an_example(folder, tmp_path, capsys):
    question = {"type": "choice", "criteria": dict.fromkeys(map(str, range(30)))}
    path = tmp_path / "fit.json"
    command = [*calibrating(folder, tmp_path, question, "7"), "--output", str(path)]
    assert main(command) == 0
    assert re.search(r"Leaving out letters: .*in:1: .* letter codes", capsys.readouterr().err)
    assert list(json.loads(path.read_text())["temperatures"]["readouts"]) == ["likelihood"]
    assert "letter codes" in failure(capsys, *command, "--readout", "letters")
    hopeless = [example(number) | {"images": ["data:;base64,"]} for number in range(10)]
    write_rows(tmp_path / "in", hopeless)
    assert "takes only text" in failure(capsys, *command)


@pytest.mark.parametrize(
    ("template", "budget", "thought"),
    [("qwen3", 1, True), ("qwen3", 0, False), (None, 1, False)],
)
def test_calibrate_to_standard_output_says_whether_the_examples_thought(
    tmp_path, monkeypatch, capsys, template, budget, thought
):
    model = save_chat_model(tmp_path / "model", template=template)
    command = calibrating(model, tmp_path, QUESTIONS["refund"], True, reasoning_budget=budget)
    monkeypatch.chdir(tmp_path)
    assert main([*command, "--output", "-", "--readout", "likelihood"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["temperatures"]["after_thinking"] is thought
    assert "accuracy" in err
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in", "model"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 2}', "later logitgate"),
        ('{"format_version": "1"}', "not a calibration"),
        ("{}", "not a calibration"),
        ("", "JSON"),
    ],
)
def test_unreadable_calibrations(loader, folder, tmp_path, text, cause):
    (tmp_path / "fit.json").write_text(text)
    with pytest.raises(SetupError, match=cause):
        load(loader, folder, calibration=[str(tmp_path / "fit.json")])


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([example(0, team="Billing")], ":1: `labels.team` is 'Billing'"),
        ([example(0, mood=3)], "0, 1, 2"),
        ([example(0, mood=1.5)], "0, 1, 2"),
        ([example(0, other=True)], "not among the questions"),
        ([example(0)] * 20, "10 different states"),
        ([example(0), example(1) | {"reasoning_budget": 5}], ":2: `reasoning_budget`"),
        ([example(0) | {"reasoning_budget": -1}, example(1)], ":2: `reasoning_budget`"),
    ],
)
def test_bad_examples(tmp_path, capsys, rows, cause):
    files = (
        "--input-jsonl",
        write_rows(tmp_path / "in.jsonl", rows),
        "--output",
        str(tmp_path / "fit.json"),
    )
    assert cause in failure(capsys, "calibrate", "--model", str(tmp_path), *files)


def test_labels_from_a_table_with_gaps():
    labelled = Labelled.read(example(0, team=None, mood=2.0))
    kinds = [question.kind for question in labelled.inquiry.questions]
    assert (kinds, labelled.labels) == (["noul", "score"], [1, 2])


async def test_a_setting_picks_the_readout_and_a_request_overrides_it(loader, folder):
    registry = load(loader, folder, readout="letters")
    assert (await decide(registry))["readout"] == "letters"
    assert (await decide(registry, readout="likelihood"))["readout"] == "likelihood"
    with pytest.raises(SetupError, match="no `head` readout"):
        load(loader, folder, readout="head")


@pytest.mark.parametrize("temperature", [0.4, 3])
def test_the_fit_recovers_a_known_temperature(temperature):
    source, outcomes = random.Random(0), []
    for _ in range(3000):
        logits = [source.gauss(0, 2) for _ in range(4)]
        (label,) = source.choices(range(4), map(math.exp, logits))
        outcomes.append(Outcome([logit * temperature for logit in logits], label))
    assert fit_temperature(outcomes) == pytest.approx(temperature, rel=0.08)
    assert measure([each.scaled(temperature) for each in outcomes]).calibration_error < 0.03
    assert measure(outcomes).calibration_error > 0.1


def test_calibration_error_by_hand():
    sure = [math.log(0.75), math.log(0.25)]
    quality = measure([Outcome(sure, 0), Outcome(sure, 1), Outcome([0, 0], 0), Outcome([0, 0], 0)])
    assert (quality.accuracy, quality.calibration_error) == pytest.approx((0.5, 0.125))


def test_a_state_is_never_on_both_sides():
    held = hold_out([*range(20), *range(20)], 0.25)
    assert (held[:20], sum(held)) == (held[20:], 10)
