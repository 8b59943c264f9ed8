"""Budgets against real chat templates, with a model whose words the test decides."""

import copy

import pytest

from gateway.chat.template import Markers, read_template
from schemas.chat import ChatRequest
from tests.support.models import real_template
from tests.support.puppet import Puppet
from tests.support.servers import user

# One token for each word and for each newline.
LINES = "one two three four\nfive six seven eight\nnine ten\n"
ENDLESS = "one" + " two" * 600
TOOL = {
    "type": "function",
    "function": {"name": "say", "parameters": {"properties": {"text": {"type": "string"}}}},
}


@pytest.fixture(
    scope="module",
    params=[
        ("qwen3", True),
        ("qwen3", False),
        ("qwen3_5_think", True),
        ("deepseek_r1_distill", False),
    ],
    ids=str,
)
def thinker(request, loader, tokenizer):
    template, single = request.param
    puppet = Puppet(loader, tokenizer, template, single_token_markers=single)
    puppet.opening = "<think>\n" if template == "qwen3" else ""
    return puppet


@pytest.fixture(scope="module")
def qwen3(loader, tokenizer):
    return Puppet(loader, tokenizer, "qwen3")


async def think(puppet, thought, answer="Yes.", **fields):
    delta = await puppet.says(puppet.opening + thought, answer, **fields)
    puppet.context = puppet.context.removeprefix(puppet.opening).removesuffix("<|im_end|>")
    return delta


@pytest.mark.parametrize("budget", [None, -1, 100])
async def test_a_model_that_closes_in_time_is_left_alone(thinker, budget):
    reply = await think(thinker, f"{LINES}</think>\n\n", reasoning_budget=budget)
    assert (reply.reasoning, reply.text, reply.finish_reason) == (LINES.strip(), "Yes.", "stop")
    assert thinker.context == f"{LINES}</think>\n\nYes."
    assert thinker.reasoning_tokens == 13


@pytest.mark.parametrize(
    ("budget", "context", "tokens"),
    [
        (1, "one two.\n", 2),
        (4, "one two three four\n", 5),
        (5, "one two three four\n", 5),
        (6, "one two three four\nfive six.\n", 7),
        (11, LINES, 13),
    ],
)
async def test_the_thought_ends_at_a_line_end_or_after_the_grace(thinker, budget, context, tokens):
    reply = await think(thinker, LINES + ENDLESS, reasoning_budget=budget)
    assert thinker.context == f"{context}</think>\n\nYes."
    assert (reply.reasoning, reply.text) == (context.rstrip(".\n"), "Yes.")
    assert thinker.reasoning_tokens == tokens


@pytest.mark.parametrize(("budget", "tokens"), [(30, 33), (31, 35), (200, 220)])
async def test_the_grace_is_a_tenth(thinker, budget, tokens):
    await think(thinker, ENDLESS, reasoning_budget=budget)
    assert thinker.reasoning_tokens == tokens


@pytest.mark.parametrize("budget", [0, 1, 32])
@pytest.mark.parametrize(
    ("constraint", "text"),
    [({"guided_choice": ["zq"]}, "zq"), ({"guided_json": {"const": {"a": 1}}}, '{"a": 1}')],
)
async def test_a_constraint_starts_after_the_templates_whitespace(
    thinker, budget, constraint, text
):
    reply = await think(thinker, ENDLESS, reasoning_budget=budget, **constraint)
    assert (reply.text, reply.finish_reason) == (text, "stop")
    assert bool(reply.reasoning) == bool(budget)
    assert (thinker.prompt + thinker.context).endswith(f"\n</think>\n\n{text}")


async def test_probabilities_come_after_a_thought_only_if_it_has_a_budget(thinker):
    scored = {"guided_choice": ["No", "Yes"], "choice_logprobs": True}
    reply = await think(thinker, LINES, "Yes", reasoning_budget=4, **scored)
    assert (reply.reasoning, reply.text) == ("one two three four", "Yes")
    assert reply.choice_logprobs[1]["probability"] == pytest.approx(1)
    reply = await think(thinker, LINES, "Yes", **scored)
    assert (reply.reasoning, thinker.reasoning_tokens) == ("", 0)
    assert (thinker.prompt + thinker.context).endswith(f"<think>\n\n</think>\n\n{reply.text}")


async def test_stop_strings_apply_to_the_answer_only(thinker):
    reply = await think(thinker, "It is 6.\n</think>", "Say 6 now", stop=["6"], logprobs=True)
    assert (reply.reasoning, reply.text) == ("It is 6.", "Say ")
    assert len(reply.tokens) == 2


@pytest.mark.parametrize("answer", ["A<think>B</think>C", "A</think>BC"])
async def test_no_marker_reaches_the_content(thinker, answer):
    reply = await think(thinker, "one\n</think>", answer, reasoning_budget=9)
    assert (reply.reasoning, reply.text) == ("one", "ABC")


async def test_a_turn_that_ends_in_mid_thought_still_gets_an_answer(thinker):
    reply = await think(thinker, "one two")
    assert (reply.reasoning, reply.text, thinker.reasoning_tokens) == ("one two", "Yes.", 2)
    assert thinker.context == "one two\n</think>\n\nYes."


@pytest.mark.parametrize("budget", range(1, 8))
async def test_the_hard_limit_splits_no_character(thinker, budget):
    reply = await think(thinker, "a" + "🦩" * 9, reasoning_budget=budget)
    assert thinker.context == f"{reply.reasoning}.\n</think>\n\nYes."
    assert set(reply.reasoning) <= set("a🦩")
    assert thinker.reasoning_tokens <= budget + 1


@pytest.mark.parametrize("budget", [2, 3, 4])
async def test_the_hard_limit_leaves_no_half_marker(thinker, budget):
    reply = await think(thinker, "one two</think>", reasoning_budget=budget)
    assert (reply.reasoning, reply.text) == ("one two", "Yes.")
    assert thinker.context.count("<") == 1


@pytest.mark.parametrize(("max_tokens", "thought"), [(1, 0), (20, 10), (600, 344)])
async def test_the_answer_keeps_its_share_of_max_tokens(thinker, max_tokens, thought):
    reply = await think(thinker, ENDLESS, ENDLESS, reasoning_budget=5000, max_tokens=max_tokens)
    assert (thinker.reasoning_tokens, len(reply.text.split())) == (thought, max_tokens - thought)
    assert (thinker.usage["completion_tokens"], reply.finish_reason) == (max_tokens, "length")


async def test_a_thought_leaves_room_in_the_context_for_the_options(qwen3, monkeypatch):
    backend, option = qwen3.model.backend, "one" + " two" * 79
    lengths, score = [], backend.score

    def watched(branches, scope):
        lengths.extend(len(b.context) + len(each) for b in branches for each in b.continuations)
        return score(branches, scope)

    monkeypatch.setattr(backend, "context_length", 130)
    monkeypatch.setattr(backend, "score", watched)
    scored = {"guided_choice": [option], "choice_logprobs": True, "reasoning_budget": 500}
    reply = await qwen3.says(f"<think>\n{ENDLESS}", **scored)
    assert max(lengths) <= 130
    assert (reply.text, bool(reply.reasoning)) == (option, True)


async def test_with_no_budget_a_thought_may_use_every_token(thinker):
    reply = await think(thinker, ENDLESS, max_tokens=3)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("one two two", "", "length")


async def test_a_budget_with_thinking_off_injects_nothing(qwen3):
    off = {"enable_thinking": False, "reasoning_budget": 2}
    reply = await qwen3.says(LINES, chat_template_kwargs=off)
    assert qwen3.prompt.endswith("<think>\n\n</think>\n\n")
    assert (reply.reasoning, reply.text, qwen3.context) == ("", LINES, f"{LINES}<|im_end|>")


async def test_a_model_that_does_not_open_a_thought_just_answers(qwen3):
    reply = await qwen3.says("<b> one two three", reasoning_budget=1)
    assert (reply.reasoning, reply.text) == ("", "<b> one two three")
    assert (await qwen3.says("No thought", reasoning_budget=1, guided_choice=["zq"])).text == "zq"


@pytest.mark.parametrize("budget", [2, 3, 50])
async def test_a_tool_call_ends_the_thought(qwen3, budget):
    call = '<tool_call>\n{"name": "say", "arguments": {"text": "a b c d e"}}\n</tool_call>'
    reply = await qwen3.says(f"<think>\none\n{call}", call, reasoning_budget=budget, tools=[TOOL])
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("one", "", "tool_calls")
    assert qwen3.context == f"<think>\none\n</think>\n\n{call}<|im_end|>"


async def test_the_grace_and_the_closing_text_are_settings(loader, tokenizer):
    options = {"reasoning_grace": 1, "reasoning_closing": "\nTime is up."}
    puppet = Puppet(loader, tokenizer, "qwen3_5_think", **options)
    reply = await puppet.says(ENDLESS, "Yes.", reasoning_budget=2)
    assert puppet.context == "one two two two\nTime is up.</think>\n\nYes.<|im_end|>"
    assert reply.reasoning == "one two two two"


@pytest.mark.parametrize(
    ("template", "markers"),
    [
        ("smollm2", None),
        ("llama3_1", None),
        ("smollm3", Markers("<think>", "</think>")),
        ("glm4_7", Markers("<think>", "</think>", "", "", "")),
        ("gemma4_v5", Markers("<|channel>thought", "<channel|>", "\n", "\n", "")),
        ("mistral_medium_3_5", Markers("[THINK]", "[/THINK]", "", "", "")),
    ],
)
def test_markers_are_read_from_the_template(tokenizer, template, markers):
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = real_template(template)
    assert read_template(tokenizer).markers == markers
    assert read_template(tokenizer, ("<a>", "</a>")).markers == Markers("<a>", "</a>")


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({"thinking_token_budget": 7}, 7),
        ({"reasoning_budget_tokens": 7}, 7),
        ({"thinking_budget_tokens": 7}, 7),
        ({"chat_template_kwargs": {"reasoning_budget": 7}}, 7),
        ({"reasoning_effort": "none"}, 0),
        ({"reasoning_effort": "low"}, 1024),
        ({"reasoning_effort": "max", "reasoning_budget": 7}, 7),
        ({"reasoning_budget": -1}, None),
    ],
)
def test_every_spelling_of_a_budget(fields, budget):
    assert ChatRequest.model_validate({"messages": user("a")} | fields).budget == budget
