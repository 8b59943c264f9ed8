"""Requests with hundreds of tools, and the stages in which their calls are written."""

import json

import pytest

from gateway.chat.calls import MAX_CALLS
from gateway.chat.service import chat
from gateway.tools import screening
from schemas.errors import InvalidRequestError
from tests.gateway.test_tools import ADD, FAMILIES, GREET, GREETING, SUM, calls_of, tool
from tests.support.puppet import Puppet
from tests.support.servers import serving, user

# No object satisfies it.
IMPOSSIBLE = {"type": "string", "minLength": 8, "maxLength": 5}
FORGETFUL_TEMPLATE = "{% for each in messages[-1:] %}{{ each.content }}{% endfor %}"


@pytest.fixture(scope="module", params=["qwen2_5", "qwen3_coder", "llama3_1", "smollm2"])
def puppet(request, loader, tokenizer):
    has_format = bool(FAMILIES[request.param])
    puppet = Puppet(loader, tokenizer, request.param, single_token_markers=has_format)
    puppet.format = FAMILIES[request.param] or FAMILIES["qwen2_5"]
    return puppet


@pytest.fixture
def generations(puppet, monkeypatch):
    """The backend calls that have a grammar."""
    seen, generate = [], puppet.model.backend.generate

    async def record(generation):
        seen.extend([generation] if generation.grammar else [])
        return await generate(generation)

    monkeypatch.setattr(puppet.model.backend, "generate", record)
    return seen


@pytest.fixture(autouse=True)
def _no_verdicts():
    screening._faults.clear()
    screening._passed_sets.clear()


def test_five_hundred_tools_over_http(loader, tokenizer):
    puppet = Puppet(loader, tokenizer, "smollm2", single_token_markers=False)
    # The puppet's context has no room for the tools, and it doesn't read them anyway.
    puppet.tokenizer.chat_template = FORGETFUL_TEMPLATE
    puppet.model.prompter._longest_token = 10**6
    tools = [
        tool(f"tool_{at}", **{f"key_{at}_{each}": {"type": "string"} for each in range(6)})
        for at in range(500)
    ]
    arguments = {f"key_41_{each}": "x" for each in range(6)}
    ask = {"messages": user("Hi"), "tools": tools, "tool_choice": "required"}
    puppet.rehearse(FAMILIES["qwen2_5"].write("tool_41", arguments), **ask)
    with serving({"m": puppet.model}) as server:
        (choice,) = server.ok("chat/completions", temperature=0, **ask)["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert call["function"] == {"name": "tool_41", "arguments": json.dumps(arguments)}


@pytest.mark.parametrize("name", ["get", "get_all", "get.all"])
async def test_a_name_that_starts_another_is_told_from_it(puppet, name):
    tools = [tool(each, **{each: {"type": "integer"}}) for each in ("get", "get_all", "get.all")]
    reply = await puppet.says(puppet.format.write(name, {name: 7}), tools=tools)
    assert calls_of(reply) == [(name, {name: 7})]


async def test_no_grammar_holds_the_parameters_of_a_tool_that_is_not_called(puppet, generations):
    tools = [ADD, tool("other", never_compiled={"type": "string"})]
    await puppet.says(puppet.format.write(*SUM), tools=tools, tool_choice="required")
    names, arguments = (each.grammar.ebnf for each in generations)
    assert "other" in names
    assert "never_compiled" not in names + arguments


async def test_a_lone_tool_takes_one_backend_call(puppet, generations):
    reply = await puppet.says(puppet.format.write(*SUM), tools=[ADD], tool_choice="required")
    assert (calls_of(reply), len(generations)) == ([SUM], 1)


async def test_stages_meet_at_the_tokenizers_own_boundaries(puppet, generations):
    script = (puppet.format.separator or "\n").join([puppet.format.write(*SUM)] * 2)
    await puppet.says(script, tools=[ADD, GREET], tool_choice="required")
    whole, vocabulary = puppet.model.prompter.markup(script), puppet.model.vocabulary
    boundaries = {vocabulary.decode(whole[:end]) for end in range(len(whole))}
    cuts = [vocabulary.decode(each.prompt[-each.replied :]) for each in generations[1:]]
    assert len(cuts) == (3 if puppet.format.separator else 1)
    assert boundaries.issuperset(cuts)


async def test_calls_are_bounded(puppet):
    script = "\n".join([puppet.format.write(*SUM)] * (MAX_CALLS + 2))
    reply = await puppet.says(script, tools=[ADD, GREET])
    assert calls_of(reply) == [SUM] * (MAX_CALLS if puppet.format.separator else 1)
    assert reply.finish_reason == "tool_calls"


async def test_a_cut_at_any_token_keeps_only_whole_calls(puppet):
    script = f"{puppet.format.write(*SUM)}\n{puppet.format.write(*GREETING)}"
    ask = {"tools": [ADD, GREET], "tool_choice": "required"}
    await puppet.says(script, **ask)
    for max_tokens in range(1, puppet.usage["completion_tokens"]):
        reply = await puppet.says(script, max_tokens=max_tokens, **ask)
        whole = [call for call in (SUM, GREETING) if puppet.format.write(*call) in puppet.context]
        assert (calls_of(reply), reply.finish_reason) == (whole, "length")
        assert puppet.usage["completion_tokens"] == max_tokens


@pytest.mark.parametrize("others", [[], [ADD]])
async def test_an_impossible_schema_is_refused_before_the_reply_starts(puppet, others):
    request = puppet.rehearse("Hello.", tools=[*others, tool("bad", text=IMPOSSIBLE)])
    for _ in ("screened", "remembered"):
        with pytest.raises(InvalidRequestError, match="in the parameters of `bad`, no object"):
            await chat(puppet.model, request)


async def test_a_call_that_is_certain_is_compiled_before_the_reply_starts(puppet):
    endless = tool("long", items={"type": "array", "minItems": 200_000})
    with pytest.raises(InvalidRequestError, match=r"parameters of `long`, .*can't end within"):
        await chat(puppet.model, puppet.rehearse("", tools=[endless], tool_choice="required"))


async def test_a_changed_set_screens_only_its_new_schemas(puppet, monkeypatch):
    await puppet.says("Hello.", tools=[ADD, GREET])
    screened, run = [], puppet.model.constraints.run

    async def record(function, place, schemas, seconds):
        screened.extend(schemas)
        return await run(function, place, schemas, seconds)

    monkeypatch.setattr(puppet.model.constraints, "run", record)
    new = tool("new", flag={"type": "boolean"})
    await puppet.says("Hello.", tools=[GREET, new, ADD])
    assert screened == [new["function"]["parameters"]]


async def test_a_schema_that_there_was_no_time_for_is_refused_when_called(puppet, monkeypatch):
    monkeypatch.setattr(screening, "SCREENING_SECONDS", 0)
    tools = [tool("bad", text=IMPOSSIBLE), GREET]
    for _ in ("screened", "remembered"):
        reply = await puppet.says(puppet.format.write(*GREETING), tools=tools)
        assert calls_of(reply) == [GREETING]
    with pytest.raises(InvalidRequestError, match="in the parameters of `bad`, no object"):
        await puppet.says(puppet.format.write("bad", {"text": "x"}), tools=tools)
