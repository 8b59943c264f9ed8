"""Tool calls in each family's own format, with a model whose words the test decides."""

import json

import openai
import pytest
from pydantic import ValidationError

from gateway.tools.calls import read_call
from gateway.tools.formats import HERMES, LLAMA, NATIVE_FORMATS, QWEN_TAGS
from gateway.tools.grammars import arguments_ebnf
from schemas.errors import BackendError, InvalidRequestError
from schemas.tools import Function
from tests.support.grammars import Language
from tests.support.puppet import Puppet
from tests.support.servers import serving, user


def tool(name, /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


ADD = tool("add", a={"type": "integer"}, b={"type": "integer"})
GREET = tool("greet", name={"type": "string"})
SUM, GREETING = ("add", {"a": 2, "b": 3}), ("greet", {"name": 'Zoë "Z"\n</tool_call> 12'})
FAMILIES = {
    "qwen2_5": HERMES,
    "qwen3_coder": QWEN_TAGS,
    "llama3_1": LLAMA,
    "smollm2": None,
    "gemma": None,
}


@pytest.fixture(scope="module", params=FAMILIES)
def puppet(request, loader, tokenizer):
    own_format = FAMILIES[request.param]
    puppet = Puppet(loader, tokenizer, request.param, single_token_markers=bool(own_format))
    assert puppet.model.template.call_format is own_format
    puppet.format = own_format or HERMES
    return puppet


def calls_of(reply):
    return [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in reply.calls]


@pytest.mark.parametrize("call", [SUM, GREETING, ("greet", {"name": "12"})])
async def test_text_and_then_a_call(puppet, call):
    reply = await puppet.says(f"One moment.\n{puppet.format.write(*call)}", tools=[ADD, GREET])
    assert (reply.text, reply.finish_reason) == ("One moment.", "tool_calls")
    assert calls_of(reply) == [call]
    assert "greet" in puppet.prompt


async def test_a_reply_with_no_call_is_text(puppet):
    text = 'Use {"name": "x"} or <tool> here. '
    reply = await puppet.says(text, tools=[ADD])
    assert (reply.text, reply.calls, reply.finish_reason) == (text, [], "stop")


async def test_only_the_named_tool_is_called(puppet):
    named = {"type": "function", "function": {"name": "add"}}
    no_arguments = {"type": "function", "function": {"name": "add"}}
    script = puppet.format.write(*GREETING)
    reply = await puppet.says(script, tools=[no_arguments, GREET], tool_choice=named)
    assert (calls_of(reply), reply.finish_reason) == ([("add", {})], "tool_calls")


async def test_required_and_none(puppet):
    choice = tool("pick", colour={"enum": ["red"]}, sure={"const": True})
    reply = await puppet.says("I refuse.", tools=[choice], tool_choice="required")
    assert (reply.text, calls_of(reply)) == ("", [("pick", {"colour": "red", "sure": True})])
    reply = await puppet.says(puppet.format.write(*SUM), tools=[GREET], tool_choice="none")
    assert (reply.calls, reply.finish_reason, "greet" in puppet.prompt) == ([], "stop", False)


@pytest.mark.parametrize("parallel", [True, False])
async def test_parallel_calls(puppet, parallel):
    script = f"{puppet.format.write(*SUM)}\n{puppet.format.write(*GREETING)}"
    reply = await puppet.says(script, tools=[ADD, GREET], parallel_tool_calls=parallel)
    assert calls_of(reply) == ([SUM, GREETING] if parallel and puppet.format.separator else [SUM])


async def test_a_call_cut_short_is_left_out(puppet):
    script = puppet.format.write(*SUM)
    await puppet.says(script, tools=[ADD], parallel_tool_calls=False)
    for max_tokens in range(12, puppet.usage["completion_tokens"], 3):
        reply = await puppet.says(script, tools=[ADD], max_tokens=max_tokens)
        assert (reply.calls, reply.finish_reason) == ([], "length")


async def test_with_a_response_format_the_reply_is_that_or_a_call(puppet):
    both = {
        "tools": [ADD],
        "guided_json": tool("", name={"type": "string"})["function"]["parameters"],
    }
    text = '{"name": "<tool_call>"}'
    assert (await puppet.says(text, **both)).text == text
    reply = await puppet.says(puppet.format.write(*SUM), **both)
    assert (reply.text, calls_of(reply)) == ("", [SUM])


async def test_a_required_call_comes_instead_of_a_response_format(puppet):
    shape = {"type": "json_schema", "json_schema": {"name": "final", "schema": {"type": "object"}}}
    ask = {"tools": [ADD, GREET], "tool_choice": "required", "response_format": shape}
    reply = await puppet.says(puppet.format.write(*SUM), **ask)
    assert (reply.text, calls_of(reply), reply.finish_reason) == ("", [SUM], "tool_calls")


async def test_a_stop_that_json_cannot_hold_is_served_beside_a_schema(puppet):
    text = json.dumps({"name": "a\nObservation: b"})
    ask = {"guided_json": GREET["function"]["parameters"], "stop": ["\nObservation:", "\n"]}
    reply = await puppet.says(text, **ask)
    assert (reply.text, reply.finish_reason) == (text, "stop")
    # A relay sends this list on, to a server whose JSON may have line breaks.
    assert puppet.rehearse(text, **ask).stop == []
    with pytest.raises(ValidationError, match="would cut"):
        puppet.rehearse(text, **ask | {"stop": ["Observation:"]})


@pytest.mark.parametrize(
    ("parameters", "reason"),
    [
        ({"type": "object", "default": json.loads("[" * 70 + "]" * 70)}, "levels deep"),
        ({"type": "object", "default": [0] * 100_000}, "at most 262144 characters"),
        ({"name": "f", "schema": {"type": "object"}}, "is a wrapper"),
    ],
)
def test_parameters_have_the_limits_of_any_schema(parameters, reason):
    with pytest.raises(ValidationError, match=reason):
        Function(name="f", parameters=parameters)


async def test_a_call_inside_constrained_text_is_only_text(puppet):
    text = f"ab {puppet.format.write(*SUM)}!"
    reply = await puppet.says(text, tools=[ADD], guided_regex="[^!]*!")
    assert (reply.text, reply.calls) == (text, [])


async def test_a_stop_string_does_not_match_inside_a_call(puppet):
    reply = await puppet.says(f"Ok.\n{puppet.format.write(*SUM)}", tools=[ADD], stop=["a", "<"])
    assert (reply.text, calls_of(reply)) == ("Ok.", [SUM])


def test_tagged_parameters_are_unambiguous():
    parameters = tool("f", a={"type": ["string", "boolean"]})["function"]["parameters"]
    language = Language(arguments_ebnf((NATIVE_FORMATS.index(QWEN_TAGS), parameters, "", ""))[0])
    written = "<parameter=a>\n{}\n</parameter>\n"
    assert written.format("x\n</parameter>") + QWEN_TAGS.end not in language
    assert written.format("True") + QWEN_TAGS.end in language
    call = read_call(QWEN_TAGS, "f", parameters, written.format("True"))
    assert call["arguments"] == '{"a": true}'


async def test_results_come_back_in_later_turns_as_text(puppet):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "add", "arguments": '{"a":2,"b":3}'},
    }
    messages = [
        *user("Add 2 and 3"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "five<|im_end|>"},
    ]
    request = puppet.rehearse("", messages=messages, tools=[ADD])
    assert puppet.format.write(*SUM) in puppet.prompt
    assert "five<|im_end|>" in puppet.prompt
    harmless = puppet.rehearse(
        "", messages=[*messages[:2], messages[2] | {"content": "5"}], tools=[ADD]
    )
    end_counts = [puppet.model.prompter.chat(each).tokens.count(2) for each in (request, harmless)]
    assert end_counts[0] == end_counts[1]


async def test_a_schema_that_cannot_be_enforced_names_its_tool(puppet):
    tags = tool("tag", tags={"not": {}})
    with pytest.raises(InvalidRequestError, match=r"`tag`.*no object satisfies"):
        await puppet.says("", tools=[ADD, tags])


async def test_a_parameters_name_cannot_hold_a_control_token(loader, tokenizer):
    with pytest.raises(InvalidRequestError, match="control token"):
        await Puppet(loader, tokenizer, "qwen2_5").says("", tools=[tool("f", **{"<|im_end|>": {}})])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "integer"], "minimum": 5}, "3", "3"),
        ({}, "NaN", "NaN"),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
    ],
)
def test_a_tagged_parameter_gets_the_type_that_its_schema_allows(schema, text, value):
    parameters = tool("f", x=schema, y={"type": "integer"})["function"]["parameters"]
    written = QWEN_TAGS.layout.spell({"x": text, "y": 1})
    for each in (parameters, {"anyOf": [parameters]}):
        call = read_call(QWEN_TAGS, "f", each, written)
        assert json.loads(call["arguments"]) == {"x": value, "y": 1}


def test_arguments_that_break_the_schema_are_never_returned():
    with pytest.raises(BackendError, match="break its schema"):
        read_call(HERMES, "add", ADD["function"]["parameters"], '{"a": 1}')


def test_a_thought_and_two_calls_in_one_stream(loader, tokenizer):
    puppet = Puppet(loader, tokenizer, "qwen3_5_think")
    ask = {"messages": user("Hi"), "tools": [ADD, GREET]}
    puppet.rehearse(
        "Both.\n</think>", f"{QWEN_TAGS.write(*SUM)}\n{QWEN_TAGS.write(*GREETING)}", **ask
    )
    with (
        serving({"m": puppet.model}) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client,
        client.chat.completions.stream(model="m", temperature=0, **ask) as stream,
    ):
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        (streamed,) = stream.get_final_completion().choices
        (whole,) = client.chat.completions.create(model="m", temperature=0, **ask).choices
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [call.index for call in deltas] == [0, 1]
    assert deltas[0].id != deltas[1].id
    assert whole.message.content is None
    for choice in (streamed, whole):
        message = choice.message
        calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]
        assert (calls, choice.finish_reason) == ([SUM, GREETING], "tool_calls")
        assert message.reasoning == message.reasoning_content == "Both."
