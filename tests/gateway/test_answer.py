"""Text from tokens: whole characters and stop strings, however the text is split."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.base import Chunk, Token
from backends.vocabulary import Vocabulary
from gateway.chat.answer import Answer, TextRules


def deltas_of(pieces, **rules):
    """Feeds one token for each piece of bytes."""
    answer = Answer(0, TextRules(Vocabulary(tuple(pieces), frozenset(), frozenset()), **rules))
    deltas = []
    for token in range(len(pieces)):
        finish_reason = "length" if token == len(pieces) - 1 else None
        deltas.append(answer.feed(Chunk([Token(token, -1.0)], 0, finish_reason)))
        if deltas[-1].finish_reason:
            break
    return deltas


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
    data = text.encode()
    edges = [0, *sorted(cut for cut in cuts if cut < len(data)), len(data)]
    pieces = [data[start:end] for start, end in pairwise(edges)]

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
