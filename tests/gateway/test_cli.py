import json
import os
import re
import signal
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from gateway.bench.workloads import WORKLOADS
from gateway.cli.main import main
from tests.support.commands import failure
from tests.support.models import SMOLLM, load_stock, save_tiny
from tests.support.relayed import MockOpenAi
from tests.support.servers import COMMAND, launched, user


@pytest.fixture
def folder(tmp_path, tokenizer):
    tokenizer.save_pretrained(tmp_path)
    return save_tiny(tmp_path, "llama", vocab_size=len(tokenizer))


def run(*arguments, **environment):
    command = [COMMAND, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_generate_from_a_folder_equals_stock_generate(folder, tokenizer, capsys):
    prompt = tokenizer.encode("Once upon")
    stock = load_stock(folder).generate(
        torch.tensor([prompt]), max_new_tokens=8, repetition_penalty=1.3
    )
    options = "--max-new-tokens 8 --temperature 0 --repetition-penalty 1.3 --dtype float32"
    assert main(["generate", "--model", folder, "--prompt", "Once upon", *options.split()]) == 0
    assert capsys.readouterr().out == tokenizer.decode(stock[0, len(prompt) :]) + "\n"


def test_generate_offline_from_the_hub_cache(server):
    options = [
        "--max-new-tokens",
        "1",
        "--top-k",
        "2",
        "--top-p",
        "0.1",
        "--seed",
        "1",
        "--device",
        "cpu",
    ]
    arguments = ["generate", "--model", SMOLLM, "--prompt", "The capital of France is", *options]
    assert run(*arguments, HF_HUB_OFFLINE="1").stdout == " Paris\n"


def test_a_wrong_model_name_is_one_line():
    result = run("serve", "no/such-model", "--port", "0", HF_HUB_OFFLINE="1")
    assert result.returncode == 1
    assert re.fullmatch(r"logitgate: Can't load no/such-model: .*not a folder.*\n", result.stderr)


def test_a_taken_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", "--port", str(taken.getsockname()[1]))
    assert result.returncode == 1
    assert re.fullmatch(r"logitgate: .*already in use.*\n", result.stderr)


def as_classifier_without_a_head(folder):
    save_tiny(folder, "bert", AutoModel, vocab_size=49152)
    edit_config(folder, architectures=["BertForSequenceClassification"])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda f: edit_config(f, vocab_size=1000), "49152 tokens, more than the model's .* 1000"),
        (lambda f: edit_config(f, quantization_config={"quant_method": "awq"}), r"quantised.*awq"),
        (lambda f: Path(f, "config.json").rename(Path(f, "q4.gguf")), "GGUF"),
        (lambda f: Path(f, "config.json").unlink(), "no config.json"),
        (lambda f: Path(f, "model.safetensors").unlink(), "no weights"),
        (lambda f: Path(f, "model.safetensors").write_text("cut"), "header"),
        (lambda f: [path.unlink() for path in Path(f).glob("tokenizer*")], "tokenizer"),
        (lambda f: save_tiny(f, "bert", AutoModel), "BertModel is neither"),
        (lambda f: save_tiny(f, "bert", AutoModelForSequenceClassification, num_labels=3), "3 lab"),
        (lambda f: Path(f, "config.json").write_text("{}", "utf-8-sig"), "byte order mark"),
        (lambda f: Path(f, "chat_template.jinja").write_text("{{ x }}"), "leaves out the user"),
        (as_classifier_without_a_head, "lack 2 tensors, such as classifier.bias"),
    ],
)
def test_a_checkpoint_that_cannot_be_served_gets_one_line(folder, capsys, spoil, words):
    spoil(folder)
    line = failure(capsys, "generate", "--model", folder, "--prompt", "a")
    assert re.match(f"logitgate: Can't load {folder}: .*{words}", line)


def test_a_bad_sampling_flag_is_named(capsys):
    assert "--top-p: " in failure(capsys, "generate", "--model=m", "--prompt=a", "--top-p=2")


def test_the_flags_of_vllm_and_a_shutdown_that_lets_a_stream_finish(tmp_path):
    folder = save_tiny(tmp_path / "model", "llama", vocab_size=49152)
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[0].content }}\n", "utf-8-sig", newline="\r\n")
    flags = f"--tokenizer {SMOLLM} --chat-template {template} --max-model-len 400"
    with launched(
        folder, *flags.split(), "--served-model-name", "b", "c", "--served-model-name", "a"
    ) as server:
        reply = server.chat("one two", model="b", ignore_eos=True)
        assert reply["model"] == "b"
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (2, 400)
        assert server.post("completions", model=folder, prompt="a").status_code == 404

        body = {"messages": user("a"), "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
            server.process.send_signal(signal.SIGINT)
            assert b'"finish_reason":"length"' in response.read()
        assert server.process.wait(30) == 0


def test_bench_compares_servers_on_each_workload(server, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("gateway.bench.workloads.CHAT_TOKENS", 3)
    monkeypatch.setattr("gateway.cli.bench._PAUSE_SECONDS", 0)
    monkeypatch.setattr("gateway.bench.workloads.sentences", lambda count: "a")
    for name, workload in WORKLOADS.items():
        monkeypatch.setitem(WORKLOADS, name, replace(workload, clients=1, requests_each=1))
    names, chart = (
        [name for name in WORKLOADS if name not in ("rerank1000", "choice255")],
        tmp_path / "chart.png",
    )
    with MockOpenAi() as peer:
        peer.message = {"content": "refund"}
        command = ["bench", "--url", f"ours={server.url}/v1", "--rounds", "1", "--workload"]
        assert main([*command, *names]) == 0
        rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[2:]]
        assert [row[1].split("`")[1] for row in rows] == names
        assert all(float(row[2].split()[0].replace(",", "")) > 0 for row in rows)

        assert main([*command, "choice", "decide", "--url", peer.url, "--chart", str(chart)]) == 0
        assert sum(body["max_tokens"] == 1 for body in peer.bodies) == 2 * 16
    *_, ours, theirs, ratio, _ = (
        capsys.readouterr().out.splitlines()[-1].replace(",", "").split("|")
    )
    expected = float(ours.split()[0]) / float(theirs.split()[0])
    assert float(ratio) == pytest.approx(expected, abs=0.011, rel=0.02)
    assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", WORKLOADS)
def test_bench_sends_fresh_text(name):
    make_body = WORKLOADS[name].prepare("logitgate")
    assert len({json.dumps(make_body()) for _ in range(5)}) == 5


def test_bench_gives_no_credit_for_an_ignored_constraint():
    replies = [{"choices": [{"message": {"content": text}}]} for text in ("refund", "A refund.")]
    assert [WORKLOADS["choice"].count(reply) for reply in replies] == [1, 0]


def test_bench_scores_hard_schemas(server, capsys):
    assert main(["bench", "--url", server.url, "--traps", "1"]) == 0
    assert re.search(r": [2-5] of 5 replies right \(subsets ", capsys.readouterr().out)


def test_bench_scores_an_extraction(server, capsys):
    assert main(["bench", "--url", server.url, "--extraction", "2"]) == 0
    assert re.match(r"([5-9]|10) of 10 fields right", capsys.readouterr().out)
