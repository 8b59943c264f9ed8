"""Decisions on a stand-in model that says what a test tells it to."""

import copy
import math
import re

import pytest

from backends.base import BranchScores
from gateway.decisions.decider import Decider
from gateway.decisions.probe import _CASES
from gateway.decisions.questions import Inquiry, Option, Question
from gateway.decisions.readouts.letters import Letters
from gateway.decisions.readouts.likelihood import Likelihood
from schemas.calibration import Fit
from tests.support.puppet import Puppet
from tests.support.scripted import ScriptedBackend, language_model

COLOUR = Question("choice", "Which colour?", [Option("red"), Option("blue")], "q")


def decider_of(model):
    return Decider({"likelihood": Likelihood(model), "letters": Letters(model)})


def watching(puppet, monkeypatch):
    """The text of every context that is scored. The script starts wherever a prompt ends."""
    contexts, backend = [], puppet.model.backend
    score, generate = backend.score, backend.generate

    async def scoring(branches, scope):
        contexts.extend(puppet.model.vocabulary.decode(each.context) for each in branches)
        return await score(branches, scope)

    async def generating(generation):
        puppet.runner.prompt_length = len(generation.prompt) - generation.replied
        return await generate(generation)

    monkeypatch.setattr(backend, "score", scoring)
    monkeypatch.setattr(backend, "generate", generating)
    return contexts


@pytest.mark.parametrize(
    ("readout", "answer"), [("likelihood", 'Answer: "blue"'), ("letters", "A")]
)
@pytest.mark.parametrize("template", ["qwen3", "deepseek_r1_distill"])
async def test_a_budget_thinks_before_deciding(
    loader, tokenizer, monkeypatch, readout, answer, template
):
    """Only the second template opens the thought, and the model never does."""
    puppet = Puppet(loader, tokenizer, template)
    puppet.runner.script, puppet.runner.then = "Hmm, well. " * 100, answer
    contexts = watching(puppet, monkeypatch)
    decision = await decider_of(puppet.model).decide(Inquiry("Sky", [COLOUR], budget=20), readout)
    (context,), (decided,) = contexts, decision.answers
    assert re.search(r"blue.*red.*<think>\s*Hmm, well.*</think>", context, re.DOTALL)
    assert context.count("<think>") == 1
    assert (decided.best, decided.thought[:10]) == (1, "Hmm, well.")
    assert 20 <= decision.usage.reasoning_tokens <= 22


@pytest.mark.parametrize("template", ["qwen3", "deepseek_r1_distill"])
async def test_with_no_budget_the_thought_is_closed_and_empty(
    loader, tokenizer, monkeypatch, template
):
    puppet = Puppet(loader, tokenizer, template)
    contexts = watching(puppet, monkeypatch)
    decision = await decider_of(puppet.model).decide(Inquiry("Sky", [COLOUR]), "likelihood")
    assert [bool(re.search(r'<think>\s*</think>\s*Label: "$', each)) for each in contexts] == [
        True
    ] * 2
    assert decision.usage.reasoning_tokens == 0


class Reader(ScriptedBackend):
    """Gives 1 to the code of the option that it knows to be right, and `bias` to the first code."""

    context_length = 4096

    def __init__(self, tokenizer, right, bias):
        self._tokenizer, self._right, self._bias = tokenizer, right, bias

    async def score(self, branches, cache_scope=""):
        return [BranchScores(self._logprobs(branch), 0) for branch in branches]

    def _logprobs(self, branch):
        text = self._tokenizer.decode(branch.context)
        right = self._right(text)
        codes = map(self._tokenizer.decode, branch.continuations)
        return [[(f"\n{code}. {right}\n" in text) + self._bias * (code == "A")] for code in codes]


class Thinker(Reader):
    """Has a thought of one token, whatever it is asked."""

    def __init__(self, tokenizer, template_end):
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.chat_template += template_end
        super().__init__(tokenizer, lambda _: "red", bias=0)
        self.script, self.generations = [100], []
        self.decider = decider_of(language_model(tokenizer, self))


async def test_a_template_that_always_closes_the_thought_is_read_as_with_no_budget(tokenizer):
    decider = Thinker(tokenizer, "<think></think>").decider
    plain, budgeted = [
        await decider.decide(Inquiry("Sky", [COLOUR], budget=budget), "likelihood")
        for budget in (0, 20)
    ]
    assert budgeted == plain


@pytest.mark.parametrize(
    ("template_end", "after_thinking", "budget", "margin"),
    [
        ("<think>", False, 0, 0.25),
        ("<think>", False, 1, 1),
        ("<think>", True, 0, 1),
        ("<think>", True, 1, 0.25),
        ("", False, 1, 0.25),
    ],
)
async def test_a_temperature_applies_only_to_what_it_was_fitted_on(
    tokenizer, template_end, after_thinking, budget, margin
):
    decider = Thinker(tokenizer, template_end).decider
    decider.temperatures = Fit(after_thinking=after_thinking, readouts={"letters": {"choice": 4}})
    decision = await decider.decide(Inquiry("Sky", [COLOUR], budget=budget), "letters")
    red, blue = decision.answers[0].probabilities
    assert math.log(red / blue) == pytest.approx(margin)


def from_the_probe(text):
    return next(listed.split(",")[0] for state, listed in _CASES if state in text)


@pytest.mark.parametrize(("bias", "readout"), [(0.5, "letters"), (2, "likelihood")])
async def test_the_probe_tells_reading_from_guessing(tokenizer, bias, readout):
    model = language_model(tokenizer, Reader(tokenizer, from_the_probe, bias))
    assert await decider_of(model).default_readout() == readout


@pytest.mark.parametrize("count", [2, 6, 255])
async def test_rotations_outweigh_a_liking_for_the_first_letter(tokenizer, count):
    options = [Option(f"n{at:03}") for at in range(count)]
    model = language_model(tokenizer, Reader(tokenizer, lambda _: options[-1].name, bias=5))
    inquiry = Inquiry("", [Question("choice", "", options, "q")])
    assert (await decider_of(model).decide(inquiry, "letters")).answers[0].best == count - 1
