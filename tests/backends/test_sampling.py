from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from backends.base import Sampling
from backends.local.sampling import Sampler, pick

DRAWS = 3000


def frequencies(logits, may_wait=True, **options):
    samplers = [Sampler(Sampling(seed=seed, **options), []) for seed in range(DRAWS)]
    counts = Counter(pick(logits.expand(DRAWS, -1), samplers, may_wait=may_wait).tolist())
    return torch.tensor([counts[token] / DRAWS for token in range(len(logits))])


@settings(max_examples=30)
@given(
    seed=st.integers(0, 1000),
    temperature=st.floats(0.3, 3),
    top_k=st.none() | st.integers(2, 40),
    top_p=st.sampled_from([0.05, 0.5, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.02, 0.3]),
    may_wait=st.booleans(),
)
def test_draws_follow_the_distribution_of_transformers(
    seed, temperature, top_k, top_p, min_p, may_wait
):
    logits = torch.randn(30, generator=torch.Generator().manual_seed(seed)) * 2
    logits[::7] = -torch.inf
    scores = logits[None] / temperature
    for warp in (TopKLogitsWarper(top_k or 30), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warp(None, scores)
    expected = scores[0].softmax(-1)

    actual = frequencies(
        logits, may_wait, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p
    )

    assert actual[expected == 0].sum() == 0
    five_sigma = 5 * (expected * (1 - expected) / DRAWS).sqrt() + 1 / DRAWS
    assert ((actual - expected).abs() <= five_sigma).all()


def test_a_wide_nucleus_of_equal_tokens_is_cut_exactly():
    drawn = frequencies(torch.zeros(1000), top_p=0.6005).nonzero()
    assert 590 < drawn.max() <= 600


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 0}]
)
def test_greedy_settings(options):
    assert frequencies(torch.tensor([1.0, 1.1, 0.9]), **options).tolist() == [0, 1, 0]


def test_a_seeded_row_ignores_its_neighbours():
    logits = torch.randn(5, 500, generator=torch.Generator().manual_seed(0))
    options = [Sampling(seed=1, top_p=0.3), Sampling(temperature=0), Sampling(seed=2, top_p=0.5)]
    options += [Sampling(seed=3, top_k=5), Sampling(seed=4, top_k=400, min_p=0.1)]
    alone = [Sampler(each, []) for each in options]
    together = [Sampler(each, []) for each in options]
    for _ in range(20):
        expected = [pick(row[None], [each]).item() for row, each in zip(logits, alone, strict=True)]
        assert pick(logits, together).tolist() == expected
        for sampler in (*alone, *together):
            sampler.record(0)


def test_the_repetition_penalty_is_that_of_transformers():
    logits = torch.tensor([2.0, -2.0, 1.0, -1.0, 3.0])
    expected = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([[0, 1, 2, 2]]), logits[None])
    sampler = Sampler(Sampling(repetition_penalty=1.5), prompt=[0, 1])
    sampler.record(2)
    sampler.record(2)
    sampler.adjust(logits)
    assert torch.allclose(logits, expected[0])


def test_presence_and_frequency_count_only_the_reply():
    options = Sampling(presence_penalty=0.5, frequency_penalty=0.25, logit_bias={3: 7.0})
    sampler = Sampler(options, prompt=[0])
    for token in (1, 2, 2):
        sampler.record(token)
    logits = torch.zeros(4)
    sampler.adjust(logits)
    assert logits.tolist() == [0, -0.75, -1.0, 7.0]


def test_another_rows_top_k_does_not_reorder_ties():
    logits = torch.randn(2, 5000, generator=torch.Generator().manual_seed(0)).round()
    for seed in range(50):
        own, other = (Sampler(Sampling(seed=seed, top_k=count), []) for count in (20, 90))
        assert pick(logits, [own, other])[0] == pick(logits[:1], [own])[0]
