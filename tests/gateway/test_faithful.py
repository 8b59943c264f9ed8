"""A valid value comes back unchanged, and an invalid one never, whatever the grammar allows."""

import asyncio
import json

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.constraints.compiler import guarded_ebnf
from gateway.constraints.ebnf import Loose, UnenforceableError
from gateway.constraints.guard import Checks, Guard
from schemas.errors import UnsatisfiedError
from tests.gateway.test_json_grammar import INTEGER, STRING, combined, leaves, listed, record
from tests.support.grammars import Language
from tests.support.writer import Writer

FRUIT = ["apple", "banana", "cherry", "date", "elder", "fig", "grape"]
SOME_FRUIT = {"type": "array", "items": {"enum": FRUIT}, "uniqueItems": True}
SET = {"type": "array", "items": STRING, "uniqueItems": True}
MANY = record(**dict.fromkeys("abcdefgh", INTEGER))


class Sets(pydantic.BaseModel):
    tags: set[str] | None
    ids: frozenset[int]
    counts: dict[str, int] = pydantic.Field(min_length=2)


def node(tag, **members):
    return record(["type", *members], type=STRING | {"pattern": f"^{tag}$"}, **members)


@pytest.fixture(scope="module")
def writer(loader, tokenizer):
    return Writer(loader, tokenizer, "qwen2_5")


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (
            record(["query"], limit=INTEGER, lang=STRING, query=STRING),
            {"query": "cats", "lang": "en", "limit": 5},
        ),
        (MANY | {"required": ["c", "f"]}, {"b": 1, "c": 2, "a": 3, "f": 4, "h": 5, "d": 6}),
        (SOME_FRUIT, ["grape", "apple", "cherry"]),
        (SET | {"items": record(a=SET)}, [{"a": ["é", "è"]}, {"a": ["é"]}, {}]),
        (record(["a"], a=record()), {"a": {"any": [1, 1], "key": None}}),
        (
            record(["name"], name=STRING) | {"additionalProperties": True},
            {"name": "Ann", "names": [], "age": 3},
        ),
        (
            Sets.model_json_schema(),
            {"tags": ["b", "a"], "ids": [1, 12], "counts": {"x": 1, "y": 1}},
        ),
        (record(a={"items": INTEGER}, b=SET), {"a": [0, 0, 0], "b": ["0"]}),
        ({"items": INTEGER, "contains": {"minimum": 9}, "minContains": 2}, [1, 9, 2, 10, 3]),
        ({"allOf": [{"contains": {"const": 1}}, {"contains": STRING}], "maxItems": 3}, ["a", 0, 1]),
        ({"contains": STRING, "maxContains": 1}, [1, "a", 2]),
        ({"allOf": [record(a=INTEGER)], "unevaluatedProperties": STRING}, {"a": 1, "b": "x"}),
        ({"prefixItems": [STRING], "unevaluatedItems": INTEGER}, ["a", 1]),
        ({"$defs": {"x": {"$anchor": "n"} | INTEGER}, "items": {"$ref": "#n"}}, [1]),
        (record(a={"$id": "inner.json", "$defs": {"x": INTEGER}, "$ref": "#/$defs/x"}), {"a": 1}),
        ({"$dynamicAnchor": "t", "type": "array", "items": {"$dynamicRef": "#t"}}, [[], [[]]]),
        ({"contains": STRING, "unevaluatedItems": False}, ["a"]),
        (record(a=INTEGER) | {"examples": [{"$id": "http://["}]}, {"a": 1}),
        (
            record(a={"$id": "#/properties/a"} | record(b={"$ref": "#/definitions/x"}))
            | {"definitions": {"x": INTEGER}},
            {"a": {"b": 1}},
        ),
        ({"type": "integer", "multipleOf": 9973}, 19946),
        (record(["n"], n={"oneOf": [INTEGER, {"type": "number"}]}), {"n": 1.5}),
        (
            {"oneOf": [node("A"), node("B", of={"$ref": "#"}), node("C", all={"$ref": "#"})]},
            {"type": "C", "all": {"type": "B", "of": {"type": "A"}}},
        ),
    ],
    ids=lambda each: dumps(each)[:50],
)
async def test_a_valid_value_comes_back_unchanged(writer, schema, value):
    reply = await writer.writes(schema, dumps(value))
    assert (reply.text, reply.finish_reason) == (dumps(value), "stop")


@pytest.mark.parametrize(
    ("schema", "invalid", "second"),
    [
        (SET, ["pear", "fig", "pear"], ["pear", "fig", "plum"]),
        (SET, ["pear", "fig", "pear"], ["pear", "fig"]),
        (SET, ["🍐é", "🍐é"], ["🍐é", "🍐a"]),
        (SET | {"items": INTEGER}, [1, 12, 1], [1, 12, 13]),
        (SET | {"items": {}}, [{"a": 1, "b": 2}, {"b": 2, "a": 1.0}], [{"a": 1, "b": 2}, 3]),
        (SOME_FRUIT, ["fig", "date", "fig"], ["fig", "date", "apple"]),
        ({"anyOf": [SET, STRING]}, ["a", "a"], ["a", "b"]),
        (record(n={"type": "integer", "not": {"multipleOf": 2}}), {"n": 14}, {"n": 15}),
        ({"contains": STRING, "maxContains": 1}, ["a", "b"], ["a", 2]),
        (
            record(["n", "t"], n=INTEGER, t=SET, z=INTEGER)
            | {"if": record(n={"multipleOf": 2}), "then": {"required": ["z"]}},
            {"n": 4, "t": []},
            {"n": 4, "t": [], "z": 1},
        ),
        ({"items": STRING, "contains": {"maxLength": 3}}, ["a\nbcdef"], ["a\nb"]),
        ({"propertyNames": {"maxLength": 3}}, {'a"long': 1}, {'a"b': 1}),
    ],
)
async def test_a_fault_gives_way_to_the_second_thought(writer, schema, invalid, second):
    texts = {dumps(invalid): 0.7, dumps(second): 0.3}
    reply = await writer.writes(schema, texts, logprobs=True)
    assert reply.text == writer.context == dumps(second)
    assert writer.model.vocabulary.decode(each.token.id for each in reply.tokens) == reply.text


@pytest.mark.parametrize("schema", [MANY, {"type": "object"}])
async def test_no_key_comes_twice(writer, schema):
    texts = {'{"b": 1, "a": 2, "b": 3}': 0.9, '{"b": 1, "a": 2}': 0.1}
    assert (await writer.writes(schema, texts)).text == '{"b": 1, "a": 2}'


async def test_a_tools_arguments_are_checked_too(writer):
    def call(*tags):
        return f"<tool_call>\n{dumps({'name': 'f', 'arguments': {'tags': tags}})}\n</tool_call>"

    functions = [{"name": name, "parameters": record(tags=SET)} for name in "fg"]
    tools = [{"type": "function", "function": each} for each in functions]
    reply = await writer.says({call("a", "a"): 0.9, call("a", "b"): 0.1}, tools=tools)
    assert [each["function"]["arguments"] for each in reply.calls] == ['{"tags": ["a", "b"]}']


async def test_an_array_is_empty_only_if_the_model_means_that(writer):
    texts = {'[\n  "fig"\n]': 0.9, "[]": 0.09, '["fig"]': 0.01}
    assert (await writer.writes(SET, texts)).text == '["fig"]'
    assert (await writer.writes(SET, texts | {"[]": 9})).text == "[]"
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert (await writer.writes(SET | {"maxItems": 0}, texts, tools=tools)).text == "[]"


async def test_a_model_that_only_repeats_itself_is_brought_to_an_end(writer):
    texts = {dumps(["a", "b", "c", "d", again, "e"]): 0.2 for again in "abcd"}
    assert (await writer.writes(SET, texts)).text == '["a", "b", "c", "d"]'


async def test_a_stream_holds_back_only_what_may_be_taken_back(writer):
    schema, story = record(story=STRING, tags=SET), "It was a long and winding road"
    texts = {dumps({"story": story, "tags": ["x", tag]}): p for tag, p in (("x", 0.8), ("y", 0.2))}
    pieces = await writer.streams(schema, texts)
    assert json.loads("".join(pieces)) == {"story": story, "tags": ["x", "y"]}
    assert " winding" in pieces


async def test_a_reply_that_is_cut_short_keeps_its_held_text(writer):
    reply = await writer.writes(SET, '["one two three four five"]', max_tokens=3)
    assert (reply.text, reply.finish_reason) == ('["one two', "length")


def test_a_long_minimum_in_an_unanchored_pattern_is_left_to_no_redraw():
    language = Language(guarded_ebnf(STRING | {"pattern": "[a-zA-Z0-9_-]{162}"})[0])
    assert [dumps(f"id: {'a' * count}.") in language for count in (161, 162)] == [False, True]


async def test_a_value_that_is_never_found_is_an_error(writer):
    schema = {"type": "integer", "multipleOf": 999_983, "minimum": 10**7}
    with pytest.raises(UnsatisfiedError, match="multiple of 999983"):
        await writer.writes(schema, "12345678")


async def in_place(function, *arguments):
    return function(*arguments)


async def first_fault(checks, text, size):
    """It also checks that no fault reaches back into text that was settled."""
    guard, data = Guard(checks, in_place), text.encode()
    for end in range(size, len(data) + size, size):
        settled = guard.settled
        if fault := await guard.read(data[:end], is_last=end >= len(data)):
            assert settled <= fault.end
            assert fault.closing is None or settled <= fault.closing[0]
            return fault
    return None


@pytest.mark.parametrize("size", [1, 3, 99])
@pytest.mark.parametrize("kept", [r"a\né", r"\ud83c\udf50\"é", r"\\\\\\"])
async def test_a_long_string_is_closed_at_its_limit(kept, size):
    checks = Checks({"items": {"anyOf": [INTEGER, STRING | {"maxLength": 3}]}}, Loose.LENGTHS)
    assert await first_fault(checks, f'["{kept}"]', size) is None
    fault = await first_fault(checks, f'["{kept}more"]', size)
    assert fault.closing == (len(f'["{kept}'.encode()), b'"')


scalars = st.sampled_from([0, 1, 2.5, "", "a", 'é"', None])
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)


def loosely(inner):
    keywords = st.sampled_from(["contains", "unevaluatedProperties", "unevaluatedItems"])
    counts = st.sampled_from([{"uniqueItems": True}, {"minProperties": 2}, {"maxContains": 1}, {}])
    own = st.builds(lambda key, each, more: {key: each} | more, keywords, inner, counts)
    return combined(inner) | st.builds(dict.__or__, own, st.just({}) | combined(inner))


schemas = st.recursive(leaves | listed | st.just({"uniqueItems": True}), loosely, max_leaves=6)


@settings(max_examples=250)
@given(schemas, st.lists(values, max_size=8), st.sampled_from([1, 4, 999]))
def test_the_guard_passes_just_the_valid_texts_of_any_grammar(schema, examples, size):
    try:
        ebnf, loose = guarded_ebnf(schema)
    except UnenforceableError:
        return
    language = Language(ebnf)
    for text in [*language.samples(6, 200), *(t for t in map(dumps, examples) if t in language)]:
        repeats = []

        def read(pairs, repeats=repeats):
            repeats.append(len(dict(pairs)) < len(pairs))
            return dict(pairs)

        value = json.loads(text, object_pairs_hook=read)
        is_valid = jsonschema.Draft202012Validator(schema).is_valid(value) and not any(repeats)
        fault = loose and asyncio.run(first_fault(Checks(schema, loose), text, size))
        assert is_valid == (not fault), text


@settings(max_examples=120)
@given(
    st.data(), st.integers(0, 7), st.booleans(), st.integers(0, 3), st.none() | st.integers(0, 6)
)
def test_keys_may_come_in_any_order_that_passes_no_required_one(data, count, is_open, least, most):
    names, extra = list("abcdefg"[:count]), ["x", "y"] * is_open
    required = [name for name in names if data.draw(st.booleans())]
    schema = record(required, **dict.fromkeys(names, INTEGER)) | {"minProperties": least}
    schema |= {"additionalProperties": is_open} | ({} if most is None else {"maxProperties": most})
    orders = st.permutations(names + extra).flatmap(
        lambda keys: st.integers(0, len(keys)).map(lambda length: keys[:length])
    )
    try:
        language = Language(guarded_ebnf(schema)[0])
    except UnenforceableError:
        language = ()
    for keys in [names + extra, required, *data.draw(st.lists(orders, min_size=8, max_size=8))]:
        value = dict.fromkeys(keys, 1)
        in_order = all(r in keys[:at] for at, key in enumerate(keys) for r in required if r < key)
        is_valid = jsonschema.Draft202012Validator(schema).is_valid(value)
        assert (dumps(value) in language) == (is_valid and in_order), keys
