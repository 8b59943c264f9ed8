import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.base import Sampling
from backends.healing import Prefixes
from backends.local.cpu import drawing as host
from backends.local.sampling import Draw
from tests.cuda.conftest import IS_REAL
from tests.support.sampling import assert_follows, expected_shares

drawing = pytest.importorskip("backends.local.cuda.drawing")

DRAWS = 20_000 if IS_REAL else 120
# With few lanes, a small vocabulary takes several blocks, as a real one does.
SIZE, LANES = (20_001, 8192) if IS_REAL else (75, 16)


@pytest.fixture(scope="module")
def draw(worker):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drawing, "_LANES", LANES)
        yield lambda logits, draws: worker.call(
            lambda: drawing.draw_tokens(logits.to(worker.device), draws).tolist()
        )


def random_logits(seed, spread=2):
    return torch.randn(SIZE, generator=torch.Generator().manual_seed(seed)) * spread


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6, "top_p": 0.8},
        {"temperature": 3, "top_k": 5},
        {"temperature": 2, "top_k": 40, "top_p": 0.5},
        {"top_p": 0.9, "min_p": 0.2},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(draw, options):
    logits = random_logits(len(options), spread=4 if IS_REAL else 2)
    logits[::7] = -torch.inf
    draws = [Draw(0, Sampling(seed % 50 << 40, **options), seed // 50) for seed in range(DRAWS)]
    assert_follows(draw(logits[None], draws), expected_shares(logits, **options))


@settings(max_examples=60 if IS_REAL else 15)
@given(seed=st.integers(0, 999), k=st.integers(2, SIZE + 1), has_ties=st.booleans())
def test_top_k_keeps_exactly_the_best_and_their_ties(draw, seed, k, has_ties):
    """The k-th token holds the nucleus's edge, so a cut that is off by one moves that edge."""
    logits = random_logits(seed).round() if has_ties else random_logits(seed)
    least = logits.topk(min(k, SIZE)).values[-1]
    kept = int((logits >= least).sum())
    # At this temperature the weights are all but equal, and the nucleus is the best 2 or 3 tokens.
    edges = [Sampling(temperature=1e7, top_k=k, top_p=2 / (kept + shift)) for shift in (0.5, -0.5)]
    drawn = draw(logits[None], [Draw(0, each, at) for each in edges for at in range(DRAWS // 200)])
    wide = draw(logits[None], [Draw(0, Sampling(n, temperature=1e7, top_k=k)) for n in range(6)])
    assert (logits[wide] >= least).all()
    if IS_REAL and 3 < kept < 5000:
        assert (len(set(drawn[:100])), len(set(drawn[100:]))) == (2, 3)


@settings(max_examples=25)
@given(seed=st.integers(0, 999), edited=st.integers(0, SIZE), is_masked=st.booleans())
def test_masks_and_edits_are_those_of_the_host(draw, seed, edited, is_masked):
    numbers, logits = np.random.default_rng(seed), torch.stack([random_logits(0), random_logits(1)])
    edits = numbers.uniform(0.5, 4, (edited, 4)).astype(np.float32)
    edits[:, 0], edits[::5, 1] = numbers.permutation(SIZE)[:edited], -np.inf
    mask = numbers.integers(-(2**31), 2**31, (1, -(-SIZE // 32)), np.int32) if is_masked else None
    best = Sampling(temperature=0)
    draws = [Draw(1, best, 0, edits, mask), Draw(1, best), Draw(0, best, 0, edits[:3])]
    assert draw(logits, draws) == host.draw_tokens(logits, draws).tolist()


@settings(max_examples=20)
@given(seed=st.integers(0, 999), spread=st.sampled_from([0.1, 1]), has_ties=st.booleans())
def test_healing_is_that_of_the_host(draw, seed, spread, has_ties):
    numbers, logits = np.random.default_rng(seed), random_logits(seed, spread)[None]
    logits = (logits * 4).round() / 4 + 0.01 * (torch.arange(SIZE) < 9) if has_ties else logits
    # The first tokens are the prefixes of the others, and of each other.
    longest = np.minimum(numbers.integers(-1, 9, SIZE), np.arange(SIZE) - 1).astype(np.int32)
    mask = numbers.integers(-(2**31), 2**31, (1, -(-SIZE // 32)), np.int32)
    draws = [Draw(0, Sampling(temperature=0), 0, None, mask, x) for x in (Prefixes(longest), None)]
    rows = [host.restricted(logits[0], each) for each in draws]
    for row, token in zip(rows, draw(logits, draws), strict=True):
        assert row.max() - row[token] < 1e-5


def test_ties_rank_by_id(draw):
    settings = [Sampling(temperature=0), *(Sampling(n, top_p=2.5 / SIZE) for n in range(20))]
    best, *drawn = draw(torch.zeros(1, SIZE), [Draw(0, each) for each in settings])
    assert (best, set(drawn)) == (0, {0, 1, 2})


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_give_some_token(draw, value):
    logits = torch.full((2, SIZE), value)
    logits[1, ::2] = 1
    settings = Sampling(temperature=0), Sampling(top_k=3, top_p=0.5), Sampling(min_p=1)
    tokens = draw(logits, [Draw(row, each) for row in (0, 1) for each in settings])
    assert all(0 <= token < SIZE for token in tokens)
