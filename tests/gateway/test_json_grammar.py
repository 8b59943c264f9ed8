"""A schema's grammar spells only valid values, and still spells the ordinary ones.

Validity is judged by a different library from the one that the server uses.
"""

import json
import re
from decimal import Decimal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.constraints.compiler import from_gbnf, regex_ebnf
from gateway.constraints.ebnf import Rules, UnenforceableError
from gateway.constraints.text.formats import STRING_FORMATS
from gateway.constraints.text.lengths import lengthened, shortened
from gateway.constraints.text.patterns import parse
from gateway.constraints.text.regex import widths
from gateway.constraints.text.spelling import Spelling
from gateway.constraints.text.texts import Text, text_rule
from gateway.constraints.validation import violation
from tests.support.grammars import Language, schema_ebnf

STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}


def number(text):
    """The library takes no `Decimal` for an integer, as JSON Schema takes 5.0."""
    return int(value) if (value := Decimal(text)) == value.to_integral_value() else value


def is_valid(schema, text):
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    exact = json.loads(json.dumps(schema), parse_float=Decimal)
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    return kind(exact, format_checker=checker).is_valid(json.loads(text, parse_float=number))


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def tagged(tag, **properties):
    return record(["kind"], kind={"const": tag}, **properties)


TREE = {
    "$defs": {"node": record(["n"], n=INTEGER, kids={"items": {"$ref": "#/$defs/node"}})},
    "$ref": "#/$defs/node",
    "required": ["kids"],
}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}

CASES = [
    (record(["b"], a=INTEGER, b=STRING, c=NUMBER), [{"b": 'é"\n'}, {"a": -1, "b": "", "c": 1e-7}]),
    ({"required": ["x"]}, [{"x": [1, {"a": None}]}]),
    ({"type": "object"}, [{}, {"a": {"b": [True]}, "c": 1.5}]),
    ({"type": "string", "enum": ["a", 1, None]}, ["a"]),
    ({"enum": [1, 2, 3], "not": {"const": 2}}, [1, 3]),
    ({"const": {"a": [1, "é"]}}, [{"a": [1, "é"]}]),
    (TREE, [{"n": 1, "kids": [{"n": 2}, {"n": 3, "kids": []}]}]),
    ({"allOf": [record(["a"], a=NUMBER), record(["b"], a={"minimum": 3})]}, [{"a": 3, "b": 0}]),
    ({"anyOf": [STRING, INTEGER], "maxLength": 2, "minimum": 7}, ["ab", 7]),
    ({"oneOf": [tagged("a", x=INTEGER), tagged("b", x=STRING)]}, [{"kind": "b", "x": ""}]),
    (
        record(a=STRING, b=STRING) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"b": ""}],
    ),
    ({"type": "integer", "oneOf": [{"minimum": 3}, {"maximum": 5}]}, [2, 6]),
    ({"type": "string", "oneOf": [{"pattern": "a"}, {"pattern": "b"}]}, ["xa", "b"]),
    (
        {"oneOf": [record(a=STRING) | {"additionalProperties": False}, record(b=STRING)]},
        [{"b": ""}],
    ),
    ({"type": "string", "not": {"enum": ["", "ab"]}}, ["a", "abc"]),
    (
        record(["k"], k={"enum": [1, 2]}, x=STRING)
        | {"if": {"properties": {"k": {"const": 1}}}, "then": {"required": ["x"]}},
        [{"k": 1, "x": ""}, {"k": 2}],
    ),
    (record(a=STRING, b=STRING) | {"dependentRequired": {"a": ["b"]}}, [{}, {"a": "", "b": ""}]),
    (record(a=NUMBER) | {"dependentSchemas": {"a": record(a={"maximum": 0})}}, [{"a": -1}]),
    (
        record(a=STRING, b=STRING, c=STRING) | {"minProperties": 2, "maxProperties": 2},
        [{"a": "", "c": ""}],
    ),
    (record(["a"], a=STRING) | {"additionalProperties": INTEGER}, [{"a": "", "ab": 1, "": 2}]),
    ({"patternProperties": {"^a": INTEGER, "b$": STRING}}, [{"ax": 1, "xb": ""}]),
    ({"type": "object", "propertyNames": {"enum": ["x", "y"]}, "minProperties": 1}, [{"y": 0}]),
    ({"prefixItems": [INTEGER, STRING], "items": {"type": "null"}, "minItems": 3}, [[1, "", None]]),
    (DRAFT_4 | {"items": [INTEGER], "additionalItems": False}, [[], [1]]),
    ({"items": INTEGER, "minItems": 2, "maxItems": 3}, [[1, 2], [1, 2, 3]]),
    ({"type": "array", "maxItems": 0}, [[]]),
    ({"items": {"enum": [1, 1.0, 2, "a"]}, "uniqueItems": True, "minItems": 2}, [["a", 2]]),
    ({"items": {"enum": list(range(40))}, "uniqueItems": True}, [[0, 7, 39]]),
    ({"type": "number", "multipleOf": 0.01, "minimum": 0}, [0, 19.99, 100.5]),
    ({"type": "integer", "multipleOf": 7, "minimum": -100, "maximum": 10**6}, [-98, 0, 999_999]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1e-9}, []),
    (DRAFT_4 | {"type": "number", "minimum": 1, "exclusiveMinimum": True}, [1.5, 10**12]),
    ({"type": "integer", "minimum": 10**25}, [10**25]),
    ({"type": "string", "minLength": 2}, ['"\n', "abc"]),
    ({"type": "string", "minLength": 30, "maxLength": 40}, ["é" * 40]),
    ({"type": "string", "pattern": '^"[^a]\\\\é$'}, ['"\n\\é']),
    ({"type": "string", "pattern": "^https://"}, ["https://a b"]),
    ({"type": "string", "pattern": "^a$|^b+$", "maxLength": 3}, ["a", "bbb"]),
    ({"type": "string", "pattern": "^[a-z]+$", "minLength": 3, "maxLength": 999}, ["abc" * 333]),
    (
        {"type": "string", "format": "uri", "maxLength": 2083},
        ["https://docs.example.co.uk/" + "a/" * 50 + "?b=%20"],
    ),
    ({"type": "string", "format": "email", "maxLength": 100}, ["jo.doe@example.co.uk"]),
    ({"pattern": r"^[a-z][\w-]*$", "minLength": 3, "maxLength": 255}, ["a-b", "a" * 255]),
    ({"pattern": "^[a-z]+(-[a-z]+)*$", "minLength": 3, "maxLength": 200}, ["one-two-three"]),
    ({"format": "email", "minLength": 8, "maxLength": 254}, ["ann@example.com"]),
    ({"format": "uri", "minLength": 10, "maxLength": 2000}, ["http://localhost:11434/v1"]),
    ({"format": "email"}, ["a@my-big-co.co.uk", "o'brien@mail.cs.ox.ac.uk", "a" * 40 + "@x.com"]),
    ({"format": "hostname"}, ["localhost", "api.us-east-1.example.com"]),
    (
        {"format": "uri"},
        ["http://localhost:11434/v1", "https://1password.com#a", "file:///tmp/a.txt"],
    ),
    (
        {"format": "uri"},
        ["s3://b/k", "git+ssh://u:p@h/db?a=%20", "mailto:a@b.c", "http://10.0.0.1"],
    ),
    ({"type": "string", "minLength": 10}, ['He said "hi"\n']),
    ({"type": "string", "format": "date"}, ["2024-02-29", "1999-12-31"]),
    ({"type": "string", "format": "my-own", "x-unknown": 1, "title": "not"}, ["anything"]),
]


@pytest.mark.parametrize(("schema", "values"), CASES, ids=lambda case: json.dumps(case)[:60])
def test_only_valid_values_and_the_expected_ones(schema, values):
    language = Language(schema_ebnf(schema))
    samples = language.samples(25)
    assert samples
    assert [text for text in samples if not is_valid(schema, text)] == []
    for value in values:
        assert json.dumps(value, ensure_ascii=False) in language


@pytest.mark.parametrize("name", [name for name, pattern in STRING_FORMATS.items() if pattern])
@pytest.mark.parametrize("limit", [{}, {"maxLength": 80}])
def test_formats(name, limit):
    schema = {"type": "string", "format": name} | limit
    samples = Language(schema_ebnf(schema)).samples(60)
    assert len(samples) > 20
    assert [text for text in samples if violation(schema, text)] == []


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"format": "date"}, '"2023-02-29"'),
        ({"format": "ipv4"}, '"01.2.3.4"'),
        (STRING, r'"\ud800"'),
        ({"maxLength": 5}, '"\t"'),
        (record(k=STRING) | {"discriminator": {"propertyName": "k"}}, "{}"),
        (INTEGER, "1" * 79),
        (NUMBER, "0." + "1" * 23),
        (record(a=INTEGER), '{"a":  1}'),
    ],
)
def test_what_is_out_of_reach(schema, text):
    assert text not in Language(schema_ebnf(schema))


@pytest.mark.parametrize(
    ("inner", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"contains": INTEGER, "maxContains": 2}, "maxContains"),
        ({"pattern": r"(a)\1"}, "pattern"),
        ({"format": "regex"}, "format"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"type": "integer", "multipleOf": 9973}, "multipleOf"),
        ({"type": "integer", "not": {"multipleOf": 2}}, "not"),
        ({"oneOf": [INTEGER, NUMBER]}, "oneOf"),
    ],
)
def test_a_refusal_names_the_keyword_and_its_path(inner, keyword):
    with pytest.raises(UnenforceableError, match=re.escape(f"`{keyword}` at #/properties/a~1b ")):
        schema_ebnf(record(**{"a/b": inner}))


def test_a_reference_to_another_file_is_refused():
    with pytest.raises(UnenforceableError, match=r"other\.json"):
        schema_ebnf({"$ref": "other.json"})


def test_keywords_that_differ_between_drafts():
    draft_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
    assert violation(draft_7 | {"contentEncoding": "base64"}, '"?"') is None
    for keywords in ({"prefixItems": [STRING], "items": INTEGER}, {"dependentRequired": 5}):
        with pytest.raises(UnenforceableError):
            schema_ebnf(draft_7 | keywords)


def test_llama_cpps_escapes_and_dot():
    language = Language(from_gbnf(r'root ::= "\x41BC.\\x41" [.] . # A comment.'))
    assert r"ABC.\x41.é" in language


@pytest.mark.parametrize(
    "rule", ['| "||"', '"||" |', '("||" | ) # | )', '( # (\n | "||")', '"||" | other\nother ::=']
)
def test_llama_cpps_empty_alternatives(rule):
    language = Language(from_gbnf(f'root ::= "a" rest\nrest ::= {rule}\nunused ::= "b"'))
    assert [text in language for text in ("a", "a||", "a|", "ab")] == [True, True, False, False]


small = st.integers(0, 3)
names = st.sampled_from("abc")
leaves = st.booleans() | st.fixed_dictionaries(
    {},
    optional={
        "type": st.sampled_from(["string", "integer", "number", "object", "array", "null"]),
        "minimum": st.sampled_from([-1.5, 0, 2]),
        "exclusiveMaximum": st.sampled_from([0, 2.25, 30]),
        "maxLength": small,
        "pattern": st.sampled_from(["^a", "b", "^[a-c]*$"]),
        "required": st.lists(names, unique=True, max_size=2),
        "minItems": small,
        "maxProperties": small,
    },
)
listed = st.fixed_dictionaries(
    {"enum": st.lists(st.sampled_from([0, 1, 2.5, "", "a", None, [], {"a": 1}]), min_size=1)}
)


def combined(inner):
    several = st.lists(inner, min_size=1, max_size=3)
    keywords = [
        *(st.tuples(st.just(key), several) for key in ("allOf", "anyOf", "oneOf", "prefixItems")),
        *(st.tuples(st.just(key), inner) for key in ("not", "if", "then", "else", "items")),
        st.tuples(st.just("additionalProperties"), inner),
        st.tuples(
            st.sampled_from(["properties", "dependentSchemas"]), st.dictionaries(names, inner)
        ),
    ]
    return st.lists(st.one_of(keywords), min_size=1, max_size=3).map(dict)


@settings(max_examples=300)
@given(st.recursive(leaves | listed, combined, max_leaves=6))
def test_any_schema_is_enforced_or_refused(schema):
    try:
        language = Language(schema_ebnf(schema))
    except UnenforceableError:
        return
    assert [text for text in language.samples(8, 300) if not is_valid(schema, text)] == []


@given(st.integers(-1200, 1200), st.integers(0, 300), st.integers(1, 12), st.sampled_from([1, 100]))
def test_a_range_holds_exactly_its_multiples(low, span, step, scale):
    bounds = {"minimum": low, "exclusiveMaximum": low + span + step, "multipleOf": step}
    language = Language(schema_ebnf({key: value / scale for key, value in bounds.items()}))
    for units in range(low - 15, low + span + step + 15):
        is_allowed = low <= units < low + span + step and units % step == 0
        assert (str(Decimal(units) / scale) in language) == is_allowed


atoms = st.sampled_from(["a", "b", ".", "[^a]", r"\d", r"\W", "é", '"', r"\n", "()"])
patterns = st.recursive(
    atoms,
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("({}|{})".format, inner, inner),
        st.builds("({}){}".format, inner, st.sampled_from(["*", "+", "?", "{2}", "{0,300}"])),
    ),
    max_leaves=5,
)


@given(patterns, st.lists(st.text('ab1é"\n', max_size=4), max_size=20))
def test_a_regex_grammar_agrees_with_python(pattern, texts):
    language = Language(regex_ebnf(pattern))
    for text in [*texts, *language.samples(5, 12)]:
        assert (text in language) == bool(re.fullmatch(pattern, text, re.ASCII))


@settings(max_examples=40)
@given(patterns, st.integers(0, 30), st.integers(0, 40))
def test_narrowing_to_a_length_adds_no_match(pattern, shortest, spare):
    regex = shortened(lengthened(parse(pattern, whole=True), shortest), shortest + spare)
    rules = Rules()
    whole = Language(regex_ebnf(pattern))
    for text in Language(rules.text(text_rule(rules, Text((regex,)), Spelling()))).samples(3, 40):
        assert text in whole
        assert widths(regex)[0] <= len(text) <= widths(regex)[1]
