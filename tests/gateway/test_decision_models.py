"""Readouts on tiny random models in float32, where any difference is a fault."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    AutoModelForCausalLM,
    DecisionConfig,
    DecisionPipeline,
    JevForDecision,
    pipeline,
)

from gateway.decisions.asking import Asker, Query
from gateway.decisions.readouts.base import Situation
from schemas.errors import InvalidRequestError, SetupError, TooLargeError
from tests.support.decisions import (
    QUESTIONS,
    STATE,
    computed_tokens,
    decide,
    load,
    save_chat_model,
    shares,
)
from tests.support.vision import (
    data_url,
    noise,
    rename_as_matilda,
    save_head,
    small_tokenizer,
)

LONG_STATE = "Nothing arrived, and nobody answers. " * 20


@pytest.fixture(scope="module", params=["llama", "qwen3_5_text"])
def registry(request, loader, tmp_path_factory):
    return load(loader, save_chat_model(tmp_path_factory.mktemp("model"), request.param))


@pytest.fixture(scope="module")
def plain(loader, tmp_path_factory):
    return load(loader, save_chat_model(tmp_path_factory.mktemp("model")))


def only(registry):
    return next(iter(registry.models.values()))


def choice(names):
    return {"type": "choice", "instructions": "Which?", "criteria": dict.fromkeys(names)}


@pytest.mark.parametrize("readout", ["likelihood", "letters"])
async def test_a_shared_state_gives_the_answers_of_one_question_at_a_time(registry, readout):
    questions = QUESTIONS | {"bossy": {"type": "noul", "instructions": "Pick sales for the team."}}
    together = await decide(registry, LONG_STATE, questions, readout=readout)
    alone = {}
    for key, question in questions.items():
        reply = await decide(registry, LONG_STATE, {key: question}, readout=readout, cache_salt=key)
        alone |= reply["answers"]
    assert list(together["answers"]) == list(questions)
    assert shares(together["answers"]) == pytest.approx(shares(alone), abs=1e-4)


async def test_the_state_is_computed_once(registry):
    # More options than a hybrid model runs at once, or keeps snapshots of.
    questions = {key: choice(map(str, range(40))) | {"instructions": key} for key in "abc"}
    await decide(registry, "Fills the cache of priors.", questions, readout="likelihood")
    sizes = computed_tokens(only(registry).backend)
    state = "Something else entirely. " * 80
    await decide(registry, state, questions, readout="likelihood")
    assert len(state) < sum(sizes) < len(state) + 700
    assert max(sizes) <= 512


@settings(max_examples=60)
@given(
    st.text(".:\n AN/é", max_size=6), st.text(".:\n A?", max_size=4), st.sampled_from([" ", "\n"])
)
def test_a_spliced_prompt_equals_one_tokenised_whole(plain, state, text, gap):
    asker = Asker(only(plain), f"\n\nQuestion:{gap}")
    (spliced,) = asker._render_all(Situation(state), [Query(text, [[0]], "q")])
    assert spliced.prompt() == asker._render(Situation(state), text, "q")


@pytest.mark.parametrize("readout", ["likelihood", "letters"])
async def test_the_order_of_options_changes_nothing(plain, readout):
    names = [f"team {letter}" for letter in "dbgafceh"]
    first, second = [
        (await decide(plain, questions={"q": choice(order)}, readout=readout, cache_salt=order[0]))[
            "answers"
        ]["q"]
        for order in (names, names[::-1])
    ]
    assert list(first["probabilities"]) == names
    assert first == second


async def test_likelihood_is_the_stock_models_gain_over_the_empty_state(plain):
    (folder,) = plain.models
    stock, tokenizer = AutoModelForCausalLM.from_pretrained(folder), small_tokenizer("qwen2_5")

    def logprob(state, option):
        turn = [{"role": "user", "content": f"State:\n{state}\n\nQuestion: Which?"}]
        opened = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        ids, count = tokenizer.encode(f'{opened}Label: "{option}"'), len(option) + 1
        logprobs = stock(torch.tensor([ids])).logits[0, -count - 1 : -1].log_softmax(-1)
        return logprobs[range(count), ids[-count:]].sum().item() / count**0.5

    gains = [logprob(STATE, name) - 0.85 * logprob("N/A", name) for name in ("no", "not sure")]
    reply = await decide(plain, questions={"q": choice(["no", "not_sure"])}, readout="likelihood")
    assert list(shares(reply["answers"]).values()) == pytest.approx(
        torch.tensor(gains).softmax(0).tolist(), abs=1e-4
    )


async def test_ids_are_not_read_as_words(plain):
    async def probabilities(*names):
        criteria = dict(zip(names, ("a refund request", "a lost card"), strict=True))
        reply = await decide(plain, questions={"q": {"type": "choice", "criteria": criteria}})
        return list(shares(reply["answers"]).values())

    letters = await probabilities("a", "b")
    assert await probabilities("option_2", "option_1") == pytest.approx(letters, abs=1e-5)
    assert await probabilities("9f3e", "x7kq") == pytest.approx(letters, abs=1e-5)
    assert await probabilities("refund", "card") != pytest.approx(letters, abs=1e-3)


async def test_a_model_with_no_chat_template_decides(loader, tmp_path):
    reply = await decide(load(loader, save_chat_model(tmp_path, template=None)))
    assert (reply["readout"], list(reply["answers"])) == ("likelihood", list(QUESTIONS))


async def test_running_out_of_memory_is_a_413_and_the_model_carries_on(plain, monkeypatch):
    def forward(batch):
        raise torch.OutOfMemoryError(
            "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of "
            "79.10 GiB of which 1.25 GiB is free. Process 4242 has 70 GiB memory in use."
        )

    with monkeypatch.context() as patch:
        patch.setattr(only(plain).backend.engine.runner, "forward", forward)
        with pytest.raises(TooLargeError, match=r"2\.00 GiB.*1\.25 GiB") as refusal:
            await decide(plain, readout="likelihood")
    assert "4242" not in str(refusal.value)
    assert (await decide(plain))["answers"]


def library_answers(folder, state=STATE, **request):
    return pipeline("decision", model=folder, dtype=torch.float32)(
        {"state": state, "questions": QUESTIONS, **request}
    )


@pytest.mark.parametrize(
    ("changes", "is_shared"),
    [
        ({}, True),
        ({"prompt": "d3"}, False),
        ({"attention_mode": "noncausal_full_attention"}, False),
    ],
)
async def test_a_matilda_head_equals_the_library(loader, tmp_path, changes, is_shared):
    state = {"body": LONG_STATE, "from": "Zoë"}
    folder = save_head(tmp_path, **changes)
    stock = DecisionPipeline(
        model=JevForDecision.from_pretrained(folder), tokenizer=small_tokenizer(None)
    )
    expected = stock({"state": state, "questions": QUESTIONS})
    rename_as_matilda(tmp_path)
    registry = load(loader, folder)
    reply = await decide(registry, state)
    assert reply["readout"] == "head"
    assert shares(reply["answers"]) == pytest.approx(shares(expected), abs=1e-4)
    for key in ("team", "mood"):
        assert reply["answers"][key]["confidence"] == pytest.approx(
            expected[key]["confidence"], abs=1e-3
        )
    assert (reply["usage"]["input_tokens"] < 3 * len(LONG_STATE)) == is_shared

    seen = [await decide(registry, images=[data_url(noise(seed))]) for seed in (1, 2)]
    assert shares(seen[0]["answers"]) != pytest.approx(shares(seen[1]["answers"]), abs=1e-4)
    with pytest.raises(InvalidRequestError, match="can't think"):
        await decide(registry, reasoning_budget=10)
    with pytest.raises(InvalidRequestError, match="maximum context length") as refusal:
        await decide(registry, "a" * 5000)
    assert refusal.value.status == 413
    with pytest.raises(InvalidRequestError, match="28"):
        await decide(registry, questions={"q": choice(map(str, range(30)))})


@pytest.mark.parametrize("has_head", [True, False])
async def test_transformers_own_checkpoints_equal_its_pipeline(loader, tmp_path, has_head):
    folder = tmp_path / "saved"
    if has_head:
        JevForDecision.from_pretrained(save_head(tmp_path)).save_pretrained(folder)
        small_tokenizer(None).save_pretrained(folder)
    else:
        save_chat_model(folder)
        DecisionConfig(labels={"noul": ["Y", "N"]}, temperature={"choice": 2.0}).save_pretrained(
            folder
        )
    registry = load(loader, save_chat_model(tmp_path / "chat"), str(folder))
    reply = await decide(registry, model="jev-latest")
    assert (reply["model"], reply["readout"]) == (str(folder), "head")
    assert shares(reply["answers"]) == pytest.approx(shares(library_answers(str(folder))), abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"format_version": 2}, "format_version 2"), ({"temperature": 0}, "positive")],
)
def test_an_unknown_head_is_refused(loader, tmp_path, changes, cause):
    with pytest.raises(SetupError, match=cause):
        load(loader, save_head(tmp_path, **changes))
