import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backends.base import Sampling
from backends.healing import MOST_HEALED, Prefixes
from backends.local.cpu.drawing import restricted
from backends.local.sampling import Draw
from backends.vocabulary import Vocabulary

TEXTS = ['"', '",', '",\n', '"}', ",", " ", ' "', "pos", "positive", "1", "12", "caf", "café"]
TEXTS += [".", '."', '.",', "it", "it's"]
PREFIXES = Prefixes.of(
    Vocabulary(tuple(map(str.encode, TEXTS)), frozenset(), frozenset(), lambda text: [])
)


def mask_of(allowed):
    return np.array([[sum(1 << TEXTS.index(text) for text in allowed)]], np.int32)


def shares(wanted, allowed, edits=None):
    """The probabilities of the allowed tokens, before they are scaled to sum to 1."""
    logits = torch.tensor([wanted.get(text, 0.0) for text in TEXTS]).log()
    row = restricted(logits, Draw(0, Sampling(), 0, edits, mask_of(allowed), PREFIXES)).exp()
    return pytest.approx({text: p for text, p in zip(TEXTS, row.tolist(), strict=True) if p})


def test_a_banned_token_gives_its_probability_to_its_longest_allowed_prefix():
    wanted = {'",\n': 0.5, '",': 0.2, ",": 0.2, '"': 0.1}
    assert shares(wanted, ['"', '"}', ","]) == {'"': 0.8, ",": 0.2}
    assert shares(wanted, ['"', '",']) == {'"': 0.1, '",': 0.7}
    assert shares({'.",': 0.9, ".": 0.1}, [".", '."']) == {".": 0.1, '."': 0.9}


@pytest.mark.parametrize(
    ("banned", "prefix"), [("positive", "pos"), ("12", "1"), ("café", "caf"), (' "', " ")]
)
def test_words_and_numbers_are_not_cut_and_a_space_gains_nothing(banned, prefix):
    assert shares({banned: 0.9, prefix: 0.1}, [prefix]) == {prefix: 0.1}


def test_a_token_that_the_request_bans_stays_banned():
    ban = np.array([[TEXTS.index('"'), -math.inf, 1, 0]], np.float32)
    assert shares({'",': 0.9, ",": 0.1}, ['"', ","], ban) == {",": 0.1}


@given(st.lists(st.floats(0.01, 1), min_size=len(TEXTS), max_size=len(TEXTS)), st.data())
def test_no_probability_is_made_or_given_to_a_banned_token(weights, data):
    allowed = data.draw(st.sets(st.sampled_from(TEXTS)))
    wanted = dict(zip(TEXTS, weights, strict=True))
    healed = shares(wanted, allowed).expected
    assert healed.keys() == allowed
    assert all(healed[text] > wanted[text] - 1e-5 for text in allowed)
    assert sum(healed.values()) < sum(weights) + 1e-4


def test_only_the_likeliest_banned_tokens_are_healed():
    logits = np.log(np.arange(1, 21, dtype=np.float32))
    Prefixes(np.array([-1] + [0] * 19, np.int32)).heal(logits, np.array([[1]], np.int32))
    assert math.exp(logits[0]) == pytest.approx(1 + sum(range(21 - MOST_HEALED, 21)))
