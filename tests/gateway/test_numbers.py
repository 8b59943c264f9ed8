"""A number's grammar spells what programs write for valid values, and nothing that is invalid."""

import json
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.constraints.ebnf import UnenforceableError
from gateway.constraints.validation import violation
from tests.support.grammars import Language, schema_ebnf
from tests.support.puppet import Puppet

NUMBER, INTEGER = {"type": "number"}, {"type": "integer"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
CHECKS = {
    "minimum": lambda value, bound: value >= bound,
    "maximum": lambda value, bound: value <= bound,
    "exclusiveMinimum": lambda value, bound: value > bound,
    "exclusiveMaximum": lambda value, bound: value < bound,
    "multipleOf": lambda value, divisor: value % divisor == 0,
    "type": lambda value, kind: kind == "number" or value.denominator == 1,
}


def is_valid(schema, text):
    """As it is written, and as the server's validator reads it."""
    exact = json.loads(json.dumps(schema), parse_float=Fraction)
    is_exact = all(CHECKS[keyword](Fraction(text), each) for keyword, each in exact.items())
    return is_exact and violation(schema, text) is None


@pytest.mark.parametrize(
    ("schema", "allowed", "banned"),
    [
        (NUMBER, "1e-299 1.7976931348623157e+299 12E5 0.0000012345678901234567", "1.8e308 1e999"),
        (NUMBER | {"minimum": 0}, "2.5e-05 2.5E-5 6.022e23 1e+16 0.0 5e-124", "-1e-9 -0 2e308"),
        (NUMBER | {"minimum": 0, "maximum": 1}, "1e0 1.0 9.9e-1 0.30000000000000004", "8 1.1e0"),
        (NUMBER | {"exclusiveMinimum": 0}, "1e-120 0.001", "0 0.0 0e0 1e-400"),
        (NUMBER | {"minimum": -1, "maximum": 0}, "-0.0 -1e-3 -1.00", "-1.01 1e-9"),
        (NUMBER | {"exclusiveMaximum": 10**8}, "99999999.99999", "99999999.999999999 1e8"),
        (NUMBER | {"maximum": 2**63 - 1}, f"{2**63 - 1} 9.2e18", f"{2**63} {2**63 - 1}.0"),
        (NUMBER | {"minimum": 1e-40, "maximum": 2e-40}, "1.5e-40", "0 2.1e-40"),
        (NUMBER | {"multipleOf": 0.5}, "2.5 2.50 3 3.0", "2.55 2.51"),
        (NUMBER | {"multipleOf": 1e-16}, "0.5 12", "0.00000000000000005"),
        (INTEGER, f"{'123456' * 4} {-(2**256)} 5.0 -7.00", "7.5 7.5e1 5. 05 5.000"),
        (INTEGER | {"minimum": 1}, f"{2**128} 1.0", "0 0.0"),
        (INTEGER | {"multipleOf": 7}, f"14.0 {7 * (10**18 + 1)}", f"{7 * (10**18 + 1)}.0"),
        (INTEGER | DRAFT_4, f"5 {2**128}", "5.0"),
        (INTEGER | {"minimum": 1, "exclusiveMinimum": True}, "5", "1 5.0"),
    ],
)
def test_spellings(schema, allowed, banned):
    language = Language(schema_ebnf(schema))
    assert [text for text in allowed.split() if text not in language] == []
    assert [text for text in allowed.split() if violation(schema, text)] == []
    assert [text for text in banned.split() if text in language] == []


floats = st.floats(allow_nan=False, allow_infinity=False)
limits = st.one_of(
    st.sampled_from([0, 1, -1, 0.1, 10**8, 2**53, 2**63 - 1, -(2**63), 1e23, 1e-7, 1e308]),
    st.integers(-(10**25), 10**25),
    st.integers(-9999, 9999).map(lambda hundredths: hundredths / 100),
    floats,
)
ranges = st.fixed_dictionaries(
    {"type": st.sampled_from(["number", "integer"])},
    optional=dict.fromkeys(list(CHECKS)[:4], limits),
)


def language_of(schema):
    try:
        return Language(schema_ebnf(schema))
    except UnenforceableError:
        return None


def near(bound):
    """Texts on both sides of a bound, some of which a float can't tell from it."""
    exact = Decimal(json.dumps(bound))
    for place in (0, 1, 9, 15, 16, 17, 20):
        for sign in (-1, 0, 1):
            value = exact + sign * Decimal(10) ** (exact.adjusted() - place)
            yield from (f"{value:f}", f"{value:e}", f"{value:.1f}", str(int(value) + sign))


@settings(max_examples=150)
@given(ranges, st.sampled_from([None, None, None, 3, 0.01, 0.07, 0.25]))
def test_no_invalid_number_can_be_written(schema, divisor):
    texts = [text for key in schema.keys() - {"type"} for text in near(schema[key])]
    schema = schema | ({"multipleOf": divisor} if divisor else {})
    if language := language_of(schema):
        texts = [text for text in texts if text in language] + language.samples(10)
        assert [text for text in texts if not is_valid(schema, text)] == []


@settings(max_examples=150)
@given(ranges, st.lists(floats | st.floats(-2, 2) | st.integers(-(2**256), 2**256), max_size=20))
def test_a_valid_number_can_be_written_as_python_writes_it(schema, values):
    language = language_of(schema) or ()
    for value in [*values, *(schema[key] for key in schema.keys() - {"type"})]:
        text = json.dumps(value)
        is_plausible = not value or 1e-299 <= abs(value) < 1e300
        if schema["type"] == "integer" and isinstance(value, float):
            is_plausible = abs(value) < 1e15
        if is_plausible and is_valid(schema, text):
            assert text in language


@pytest.mark.parametrize(
    ("schema", "meant", "written"),
    [
        (NUMBER | {"minimum": 0}, "2.5e-05", "2.5e-05"),
        (INTEGER, "123456789012345678901234", "123456789012345678901234"),
        (NUMBER | {"exclusiveMaximum": 10**8}, "99999999.999999999", "99999999.99999999"),
    ],
)
async def test_a_reply_keeps_the_number_that_the_model_means(
    loader, tokenizer, schema, meant, written
):
    reply = await Puppet(loader, tokenizer, "qwen2_5").says(meant, guided_json=schema)
    assert (reply.text, reply.finish_reason) == (written, "stop")
