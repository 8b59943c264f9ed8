"""What keeps a body cheap to parse and to validate, and valid JSON when it is echoed."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from gateway.http import value_limits
from gateway.http.value_limits import MAX_TOKEN_IDS, MAX_VALUES, check_values
from schemas.chat import ChatRequest
from schemas.completions import CompletionRequest
from schemas.errors import InvalidRequestError, TooLargeError
from schemas.systemone import SystemOneRequest
from schemas.wire import parse_json

TEXTS = st.text('",[]{}:\\a')
VALUES = st.recursive(
    TEXTS | st.integers() | st.none(),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXTS, inner, min_size=1),
    max_leaves=12,
)


def count(value):
    items = value.values() if isinstance(value, dict) else value
    return 1 + sum(map(count, items)) if isinstance(value, dict | list) else 1


@given(VALUES)
def test_the_count_is_exact_whatever_the_strings_hold(value):
    body = json.dumps(value).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(value_limits, "MAX_VALUES", count(value))
        check_values(body)
        patch.setattr(value_limits, "MAX_VALUES", count(value) - 1)
        with pytest.raises(TooLargeError):
            check_values(body)


def test_long_texts_and_prompts_of_token_ids_pass():
    check_values(json.dumps({"state": '"a",[1],{\\' * MAX_VALUES}).encode())
    check_values(json.dumps({"prompt": [[12345] * 16_384] * 128, "n": 1}).encode())


@pytest.mark.parametrize(
    ("item", "times", "things"),
    [(b"1,", MAX_TOKEN_IDS + 1, "token ids"), (b"[],", MAX_VALUES, "JSON values")],
)
def test_a_prompt_is_bounded_too(item, times, things):
    with pytest.raises(TooLargeError, match=things):
        check_values(b'{"prompt": [' + item * times + b"1]}")


@pytest.mark.parametrize(
    ("schema", "fields"),
    [
        (CompletionRequest, {"prompt": [-1] * 1000}),
        (CompletionRequest, {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(1000)))}),
        (ChatRequest, {"messages": [{"role": "user", "content": [0] * 1000}] * 10}),
        (SystemOneRequest, {"images": [0] * 1000}),
    ],
)
def test_validation_stops_at_the_first_bad_item(schema, fields):
    with pytest.raises(ValidationError) as refusal:
        schema.model_validate(fields)
    assert refusal.value.error_count() < 5


@pytest.mark.parametrize("number", ["1e999", "-2E+308", "9" * 400 + ".0"], ids=lambda n: n[:9])
def test_a_number_that_overflows_is_refused(number):
    assert parse_json(f'["{number}", "Infinity", 1e308]'.encode(), "It")[2] == 1e308
    with pytest.raises(InvalidRequestError, match="too large"):
        parse_json(f'{{"a": [{number}]}}'.encode(), "It")
