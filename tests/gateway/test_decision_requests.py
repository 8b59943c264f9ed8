"""Reading a request into the internal form, with no model."""

import pytest

from gateway.decisions import systemone
from schemas.errors import InvalidRequestError, TooLargeError
from schemas.openai_decisions import DecisionRequest
from schemas.systemone import Asset, SystemOneRequest

ASSETS = {"<a>": {"data_base64": "AAAA"}, "<b>": {"data_base64": "BBBB"}}


def asking(state="", assets=ASSETS, **question):
    return SystemOneRequest(state=state, questions={"q": question}, assets=assets)


def test_mentions_are_numbered_without_comparing_images():
    class Data(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            pytest.fail("two images were compared")

    assets = {name: Asset.model_construct(data_base64=Data("AAAA")) for name in ("<a>", "<b>")}
    request = asking("<b><b>", assets, type="noul", instructions="<a><b><a>")
    inquiry = systemone.read_request(request)
    (question,) = inquiry.questions
    assert inquiry.state == "[image 1][image 1]"
    assert question.instructions == "[image 2][image 1][image 2]"
    params = [each.param for each in (*inquiry.pictures, *question.pictures)]
    assert params == ["assets.<b>", "assets.<a>"]


@pytest.mark.parametrize(
    ("kind", "criteria"),
    [
        ("choice", {"<a>": None, "other": None}),
        ("choice", {"like": "<b>"}),
        ("choice", {"like": {"<b>": "this"}}),
        ("score", ["as in <a>"]),
        ("noul", {"true": ["<a>"]}),
    ],
)
def test_criteria_hold_no_images(kind, criteria):
    with pytest.raises(InvalidRequestError, match=r"`questions.q.criteria` mentions an image"):
        systemone.read_request(asking(type=kind, criteria=criteria))


def test_parts_are_counted_over_the_whole_request():
    parts = [{"type": "input_text", "text": "a"}] * 3334
    items = [
        {"role": "user", "content": parts},
        {"type": "function_call_output", "call_id": "1", "output": parts},
    ]
    DecisionRequest(input=items, questions=[{"type": "predicate", "instructions": parts[2:]}])
    with pytest.raises(TooLargeError, match="10002 parts"):
        DecisionRequest(input=items, questions=[{"type": "predicate", "instructions": parts}])


def test_assets_are_counted_before_any_is_validated():
    with pytest.raises(TooLargeError, match="9 images"):
        asking(assets=dict.fromkeys("abcdefghi"), type="noul", instructions="A cat?")
