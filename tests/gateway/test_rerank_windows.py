from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.rerank.dialects import rerank
from gateway.rerank.families import Classifier
from gateway.rerank.frames import TemplateFramer
from gateway.rerank.service import Reranker
from gateway.rerank.windows import starts
from schemas.errors import InvalidRequestError, TooLargeError
from schemas.rerank import RerankRequest
from tests.support.rerankers import answering_tokenizer

TOKENIZER = answering_tokenizer()
TEMPLATE = "[{{ messages[-2].content }}]::{{ messages[-1].content }}\n<|im_end|>"
FRAMER = TemplateFramer(TOKENIZER, TEMPLATE)
DIGITS = "".join(f"{number:02}" for number in range(40))


class Recorder:
    """Leaves 20 tokens of a document beside the query `q`."""

    context_length = 27

    async def run(self, pairs):
        self.seen = [TOKENIZER.decode(pair.ids) for pair in pairs]
        assert all(len(pair.ids) <= self.context_length for pair in pairs)
        return [text.count("7") for text in self.seen]


async def read(document, query="q", **fields):
    """What the model saw of the document, and its margin."""
    backend, request = (
        Recorder(),
        RerankRequest(query=query, documents=[document], raw_scores=True, **fields),
    )
    (result,) = (await rerank(Reranker(Classifier(backend, FRAMER)), "", request))["results"]
    assert all(text.startswith("[q]::") and text.endswith("\n<|im_end|>") for text in backend.seen)
    return [text[5:-11] for text in backend.seen], result["relevance_score"]


@given(st.integers(0, 5000), st.integers(4, 600))
def test_windows_cover_everything_and_overlap(length, room):
    places = starts(length, room)
    assert (places[0], places[-1]) == (0, max(0, length - room))
    assert all(0 < after - before <= room - room // 4 for before, after in pairwise(places))


async def test_the_best_window_wins():
    windows, margin = await read(DIGITS[:30] + "7777" + DIGITS[:16])
    assert ([len(each) for each in windows], margin) == ([20] * 3, 5)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"truncate": True}, [DIGITS[:20]]),
        ({"truncate": True, "truncation_direction": "Left"}, [DIGITS[-20:]]),
        ({"truncate": True, "truncation_side": "left"}, [DIGITS[-20:]]),
        ({"truncate_prompt_tokens": 12}, [DIGITS[:5]]),
        ({"max_tokens_per_doc": 3}, [DIGITS[:3]]),
        ({"document_max_length": 3}, [DIGITS[:3]]),
        ({"max_tokens_per_doc": 25}, [DIGITS[:20], DIGITS[5:25]]),
        ({"max_chunks_per_doc": 2}, [DIGITS[:20], DIGITS[15:35]]),
        ({"query": "q and more", "query_max_length": 1, "truncate": True}, [DIGITS[:20]]),
        (
            {"query": "more " * 99 + "q", "query_max_length": 1, "truncation_direction": "left"}
            | {"truncate": True},
            [DIGITS[-20:]],
        ),
    ],
)
async def test_a_document_is_cut_only_as_asked(fields, expected):
    assert (await read(DIGITS, **fields))[0] == expected


async def test_voyages_truncation_cuts_only_what_would_be_refused():
    assert await read(DIGITS, truncation=True) == await read(DIGITS)
    windows, _ = await read(DIGITS * 20_000, truncation=True)
    assert (len(windows), windows[0]) == (128, DIGITS[:20])


@pytest.mark.parametrize("field", ["truncate", "truncation"])
async def test_a_cut_is_not_refused_for_its_characters(monkeypatch, field):
    monkeypatch.setattr("gateway.rerank.windows.MAX_CHARACTERS", 50)
    assert (await read(DIGITS, **{field: True}))[0][0] == DIGITS[:20]


async def test_a_huge_document_can_be_cut():
    assert (await read("1" * 5_000_000, truncate=True))[0] == ["1" * 20]


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"document": "1" * 2000}, "documents[0]", "limit of 128.*`truncate` or `max_tokens_per"),
        ({"document": "1" * 1_000_001}, "documents[0]", "1 over.*`truncate` or `max_tokens_per"),
        ({"document": "1", "query": "q" * 30, "truncate": True}, "query", "`query_max_length`"),
        ({"document": DIGITS, "query": "q" * 10}, "query", r"and documents\[0\].*`query_max_len"),
        ({"document": "1", "query": "q" * 2705}, "query", "5 over the limit of 2700.*`query_max"),
        ({"document": "1", "truncate_prompt_tokens": 7}, "query", "Raise `truncate_prompt_tokens`"),
    ],
)
async def test_what_cannot_be_read_whole_is_refused(fields, param, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refusal:
        await read(**fields)
    assert refusal.value.param == param


async def test_a_decision_is_not_told_of_fields_that_it_lacks():
    request = RerankRequest(query="q" * 30, documents=[])
    with pytest.raises(InvalidRequestError, match=r"for state, which is 10 over \(context_length"):
        await Reranker(Classifier(Recorder(), FRAMER)).score(request, ["1"], ["option"], "state")


@pytest.mark.parametrize(
    ("documents", "query", "batches"),
    [(["1" * 150_000] * 64, "q", [1]), (["1"] * 10_000, "q" * 14_000, [])],
)
async def test_a_refusal_comes_before_much_is_tokenised(monkeypatch, documents, query, batches):
    seen, encode = [], FRAMER.encode

    def counted(query, instruction, texts):
        seen.append(len(texts))
        return encode(query, instruction, texts)

    monkeypatch.setattr(FRAMER, "encode", counted)
    monkeypatch.setattr(Recorder, "context_length", len(query) + 26)
    request = RerankRequest(query=query, documents=documents)
    with pytest.raises(TooLargeError):
        await rerank(Reranker(Classifier(Recorder(), FRAMER)), "", request)
    assert seen == batches
