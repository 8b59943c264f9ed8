"""The worked example of a plug-in, and plug-ins that are wrong."""

import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from schemas.config import ModelSettings
from schemas.errors import SetupError
from tests.support.scripted import ScriptedBackend
from tests.support.servers import contents, launched, user
from tests.support.upstreams import gateway

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin" / "parrot.py"
PARROT = runpy.run_path(str(EXAMPLE))


@pytest.fixture(scope="module")
def weights(loader, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parrot")
    loader.worker("cpu").call(torch.enable_grad()(lambda: PARROT["train"](folder)))
    return str(folder)


@pytest.fixture(scope="module")
def parrot(loader, weights):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(EXAMPLE.parent)
        patch.setattr(sys, "path", [*sys.path])
        with gateway(loader, weights, backend="parrot:load") as server:
            yield server


def changed(settings):
    return replace(PARROT["load"](settings), **settings.backend_options)


def test_it_chats_and_streams(parrot):
    assert parrot.say("What do you want?", temperature=0) == "Polly wants a cracker."
    pieces = contents(parrot.events(messages=user("Hello!"), temperature=0))
    assert "".join(pieces) == "Hello! Polly here."
    assert len(list(filter(None, pieces))) > 2


def test_it_samples_and_follows_a_choice(parrot):
    replies = parrot.chat(temperature=5, n=4, seed=1, max_tokens=8)["choices"]
    assert len({each["message"]["content"] for each in replies}) > 1
    assert parrot.say("Hello!", guided_choice=["zq", "晴"]) in ("zq", "晴")


def test_its_scores_are_the_modules_own(parrot, loader, weights):
    options = ["yes", "no", "no way"]
    reply = parrot.chat("Are you a fish?", guided_choice=options, choice_logprobs=True)

    def score(option):
        plugin = PARROT["load"](ModelSettings(model=weights, device="cpu"))
        prompt, ids = (
            plugin.tokenizer.encode(f"{t}<end>").ids for t in ("Are you a fish?", option)
        )
        logits = plugin.logits([*prompt, *ids[:-1]], len(ids))
        return logits.log_softmax(-1)[range(len(ids)), ids].sum().item()

    expected = loader.worker("cpu").call(lambda: list(map(score, options)))
    scores = [each["logprob"] for each in reply["choices"][0]["choice_logprobs"]]
    assert scores == pytest.approx(expected, abs=1e-4)


def test_an_entry_point_may_bring_a_whole_backend(loader, weights, tmp_path, monkeypatch):
    (package := tmp_path / "mine-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(f"[logitgate.backends]\nmine = {__name__}:changed\n")
    monkeypatch.syspath_prepend(tmp_path)
    backend = ScriptedBackend()
    options = {"logits": None, "backend": backend}
    with gateway(loader, weights, backend="mine", backend_options=options) as server:
        assert server.chat(seed=1)["usage"]["completion_tokens"] == 1
    assert len(backend.generations) == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"backend": "absent"}, "no installed package has a backend named absent"),
        ({"backend": "absent:load"}, "No module named 'absent'"),
        ({"backend": "builtins:repr"}, "must return a Plugin"),
        ({"backend_options": {"vocabulary_size": 999}}, r"not \(2, 999\)"),
        ({"backend_options": {"end_token": "<eos>"}}, "no end_token <eos>"),
        ({"backend_options": {"logits": None}}, "either logits or a backend"),
        ({"tokenizer": "other"}, "tokenizer is not for a plug-in"),
    ],
)
def test_a_wrong_plug_in_stops_the_start_with_its_cause(loader, weights, settings, cause):
    settings = {"backend": f"{__name__}:changed"} | settings
    with pytest.raises(SetupError, match=cause), gateway(loader, weights, **settings):
        pass


def breaking(settings):
    """The example, on a device that fails for good at a long prompt."""
    plugin = PARROT["load"](settings)

    def logits(tokens, count):
        if len(tokens) > 50:
            raise torch.AcceleratorError("an illegal memory access")
        return plugin.logits(tokens, count)

    return replace(plugin, logits=logits)


def test_a_dead_engine_ends_the_process_with_a_failing_status(weights, monkeypatch):
    monkeypatch.chdir(EXAMPLE.parents[2])
    with launched(
        weights, "--backend", f"{__name__}:breaking", "--readout", "likelihood"
    ) as server:
        assert server.post("completions", prompt="Hi", max_tokens=1).status_code == 200
        assert server.post("completions", prompt="§" * 50, max_tokens=1).status_code == 503
        assert server.process.wait(30) == 1
