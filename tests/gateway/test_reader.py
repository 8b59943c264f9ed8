"""Text from tokens: whole characters and stop strings, however the text is split."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.base import Token
from backends.vocabulary import Vocabulary
from gateway.chat.reader import TextReader, TextRules
from gateway.chat.turn import Delta


def deltas_of(pieces, **rules):
    """Feeds one token for each piece of bytes. A marker shows as the finish reason."""
    vocabulary = Vocabulary(tuple(pieces), frozenset(), frozenset(), None)
    reader = TextReader(TextRules(vocabulary, **rules))
    deltas = []
    for token in range(len(pieces)):
        text = reader.feed(Token(token, -1.0))
        if reader.has_ended or token == len(pieces) - 1:
            ending = reader.marker or ("stop" if reader.has_ended else "length")
            text += reader.flush()
            return [*deltas, Delta(0, text, reader.take_tokens(), finish_reason=ending)]
        deltas.append(Delta(0, text, reader.take_tokens()))
    raise AssertionError("there were no pieces")


def split(text, cuts):
    data = text.encode()
    edges = [0, *sorted(cut for cut in cuts if cut < len(data)), len(data)]
    return [data[start:end] for start, end in pairwise(edges)], edges


def outcome(deltas):
    return "".join(delta.text for delta in deltas), deltas[-1].finish_reason


@given(
    text=st.text("ab🦩é", min_size=1, max_size=14),
    stops=st.lists(st.text("ab🦩", min_size=1, max_size=4), max_size=3),
    cuts=st.sets(st.integers(1, 56)),
)
def test_the_text_ends_before_the_first_stop_however_it_is_split(text, stops, cuts):
    expected = text, "length"
    for end in range(len(text), 0, -1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, found))], "stop"
    pieces, edges = split(text, cuts)

    deltas = deltas_of(pieces, stop_strings=stops)

    assert outcome(deltas) == expected
    reported = [pieces[placed.token.id] for delta in deltas for placed in delta.tokens]
    kept = len(expected[0].encode())
    assert reported == [piece for piece, at in zip(pieces, edges, strict=False) if at < kept]


@pytest.mark.parametrize("size", range(1, 12))
def test_a_stop_at_every_offset_within_tokens(size):
    for offset in range(size):
        data = b"." * offset + b"four, fine. four, five, six"
        pieces = [data[at : at + size] for at in range(0, len(data), size)]
        deltas = deltas_of(pieces, stop_strings=["four, five"])
        assert outcome(deltas) == ("." * offset + "four, fine. ", "stop")


def test_a_false_start_is_released_as_soon_as_it_fails():
    deltas = deltas_of([b"one four", b", fi", b"ne", b" four"], stop_strings=["four, five"])
    assert [delta.text for delta in deltas] == ["one ", "", "four, fine", " four"]


def test_stop_strings_wait_for_min_tokens():
    deltas = deltas_of([b"a.", b"b.", b"c", b"d.", b"e"], stop_strings=["."], min_tokens=2)
    assert outcome(deltas) == ("a.b.cd", "stop")


def test_a_character_cut_by_the_limit_is_dropped():
    assert outcome(deltas_of([b"a", "🦩".encode()[:2]])) == ("a", "length")


def test_only_the_templates_own_space_is_removed():
    assert outcome(deltas_of([b"", b"  a", b" b"], prefix=" "))[0] == " a b"


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "<", "</th", "<tool", "\n", " ", "a", "6", "🦩"]


@settings(max_examples=400)
@given(
    fragments=st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=12),
    cuts=st.sets(st.integers(1, 80), max_size=30),
    rules=st.fixed_dictionaries(
        {
            "markers": st.sampled_from([[], ["<tool_call>"], ["</think>", "<tool_call>"]]),
            "erased": st.sampled_from([[], ["<think>"]]),
            "stop_strings": st.sampled_from([[], ["6"], ["\n\n", "a<"]]),
            "markers_only_open": st.booleans(),
            "trims_start": st.booleans(),
        }
    ),
)
def test_markers_are_found_however_the_text_is_split(fragments, cuts, rules):
    text = "".join(fragments)
    whole = outcome(deltas_of([text.encode()], **rules))
    assert outcome(deltas_of(split(text, cuts)[0], **rules)) == whole
    hidden = rules["erased"] + ([] if rules["markers_only_open"] else rules["markers"])
    assert not any(marker in whole[0] for marker in hidden)
