import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import RepetitionPenaltyLogitsProcessor

from backends.base import Generation, Sampling
from backends.local.cpu.drawing import draw_tokens, restricted
from backends.local.sampling import Draw, Sampler
from tests.support.sampling import assert_follows, expected_shares


def drawn(logits, **options):
    draws = [Draw(0, Sampling(seed=seed, **options)) for seed in range(2000)]
    return draw_tokens(logits[None], draws).tolist()


def adjusted(logits, sampler):
    return restricted(torch.tensor(logits), sampler.draw(0)).tolist()


@settings(max_examples=30)
@given(
    seed=st.integers(0, 1000),
    temperature=st.floats(0.3, 3),
    top_k=st.none() | st.integers(2, 40),
    top_p=st.sampled_from([0.05, 0.5, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.02, 0.3]),
)
def test_draws_follow_the_distribution_of_transformers(seed, **options):
    logits = torch.randn(30, generator=torch.Generator().manual_seed(seed)) * 2
    logits[::7] = -torch.inf
    assert_follows(drawn(logits, **options), expected_shares(logits, **options))


def test_a_wide_nucleus_of_equal_tokens_is_cut_exactly():
    assert 590 < max(drawn(torch.zeros(1000), top_p=0.6005)) <= 600


def test_top_k_keeps_the_tokens_that_tie_for_its_last_place():
    assert set(drawn(torch.tensor([1.0, 0.5, 2.0, 1.0]), top_k=2)) == {0, 2, 3}


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 0}]
)
def test_greedy_settings(options):
    assert set(drawn(torch.tensor([1.0, 1.1, 0.9]), **options)) == {1}


def test_the_repetition_penalty_is_that_of_transformers():
    logits = [2.0, -2.0, 1.0, -1.0, 3.0]
    penalise = RepetitionPenaltyLogitsProcessor(1.5)
    expected = penalise(torch.tensor([[0, 1, 2, 2]]), torch.tensor([logits]))
    sampler = Sampler(Generation([0, 1], 9, Sampling(repetition_penalty=1.5)))
    sampler.record(2)
    sampler.record(2)
    assert adjusted(logits, sampler) == pytest.approx(expected[0].tolist())


def test_presence_and_frequency_count_only_the_reply():
    options = Sampling(presence_penalty=0.5, frequency_penalty=0.25, logit_bias={3: 7.0})
    sampler = Sampler(Generation([0, 1], 9, options, replied=1))
    ahead = sampler.after(2).after(2)
    assert adjusted([0.0] * 4, ahead) == [0, -0.75, -1.0, 7.0]
    assert adjusted([0.0] * 4, sampler) == [0, -0.75, 0, 7.0]


def test_after_min_tokens_a_stop_token_has_its_bias_back_unless_it_is_banned():
    rules = {"stop_tokens": frozenset({0, 1}), "banned_tokens": frozenset({1}), "min_tokens": 1}
    sampler = Sampler(Generation([2], 9, Sampling(logit_bias={0: 3, 1: 3}), **rules))
    assert adjusted([0.0] * 3, sampler) == [-torch.inf, -torch.inf, 0]
    assert adjusted([0.0] * 3, sampler.after(2)) == [3, -torch.inf, 0]
