"""Whatever is sent to the parsers that we wrote, the answer is a result or one of our errors."""

import json
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from backends.grammar_checks import check_grammar
from backends.remote.gbnf import to_gbnf
from gateway.constraints.compiler import from_gbnf, guarded_ebnf, regex_ebnf
from gateway.constraints.ebnf import UnenforceableError
from gateway.http import value_limits
from schemas.errors import InvalidRequestError, TooLargeError
from tests.support.scripted import language_model
from tests.support.servers import serving, user

KEYWORDS = """type properties required items prefixItems additionalProperties patternProperties enum
const anyOf oneOf allOf not if then $ref $defs minimum maximum exclusiveMinimum multipleOf minLength
maxLength pattern format minItems maxItems uniqueItems contains minProperties propertyNames a"""
WORDS = "object array string integer number null # #/$defs/a #/properties/a date ^a+$ ( a"
LEAVES = st.sampled_from([None, True, False, 0, 1, 3, -1, 0.5, 1e300, *WORDS.split()])
PIECES = (
    r"""a é . * + ? | ( ) [ ] ^ $ - \ {2} {1,3} {3,1} { \d \W \b \1 \u00e9 \x4 (?: (?= (?i) \p{L}"""
)


def values(keys):
    return st.recursive(
        LEAVES,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4),
        max_leaves=12,
    )


def joined(pieces):
    return st.lists(st.sampled_from(pieces), max_size=10).map("".join)


KEYS = st.sampled_from(KEYWORDS.split())


@settings(max_examples=500)
@given(st.dictionaries(KEYS, values(KEYS), max_size=3))
@example({"prefixItems": {"type": None}})
@example({"propertyNames": {"type": None}})
def test_any_schema(schema):
    with suppress(UnenforceableError, InvalidRequestError):
        check_grammar(guarded_ebnf(schema)[0])


@settings(max_examples=500)
@given(joined(PIECES.split()))
def test_any_regular_expression(pattern):
    with suppress(UnenforceableError):
        check_grammar(regex_ebnf(pattern))


@settings(max_examples=300)
@given(joined([*'"[]()|*.#\n\\ ', '"a"', "[^a]", "root", "x", " ::= ", "{2,}", r"\x41", "(="]))
def test_any_grammar(rule):
    with suppress(InvalidRequestError):
        check_grammar(ebnf := from_gbnf(f"root ::= {rule}"))
        assert to_gbnf(ebnf).startswith("root ::=")


@given(values(st.text('a",[\\', max_size=3)), st.integers(1, 12))
def test_a_body_is_refused_only_for_values_outside_its_strings(value, limit):
    def count(each):
        inner = (
            each.values() if isinstance(each, dict) else each if isinstance(each, list) else None
        )
        return 1 if inner is None else 1 + max(1, sum(map(count, inner)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(value_limits, "MAX_VALUES", limit)
        try:
            value_limits.check_values(json.dumps(value).encode())
        except TooLargeError:
            assert count(value) > limit
        else:
            assert count(value) <= limit


@pytest.fixture(scope="module")
def scripted(tokenizer, loader):
    with serving({"m": language_model(tokenizer, sandbox=loader.sandbox)}) as server:
        schemas = server.http.get("/openapi.json").json()["components"]["schemas"].values()
        server.fields = sorted({name for each in schemas for name in each.get("properties", ())})
        yield server


@settings(max_examples=300)
@given(data=st.data())
def test_any_field_of_any_request(scripted, data):
    bodies = {
        "chat/completions": {"messages": user("a")},
        "completions": {"prompt": "a"},
        "rerank": {"query": "a", "documents": ["a"]},
        "embeddings": {"input": "a"},
        "systemone": {"state": "a", "questions": {"a": {"type": "noul"}}},
        "decisions": {"input": "a", "questions": [{"type": "predicate", "instructions": "a"}]},
    }
    route, fields = data.draw(st.sampled_from([*bodies])), st.sampled_from(scripted.fields)
    change = data.draw(
        st.dictionaries(st.sampled_from([*bodies[route]]) | fields, values(fields), max_size=2)
    )
    assert scripted.http.post(f"/v1/{route}", json=bodies[route] | change).status_code < 500
