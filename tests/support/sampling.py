"""What any device's draws are compared with."""

import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


def expected_shares(logits, temperature=1, top_k=None, top_p=1, min_p=0):
    """Each token's probability in transformers."""
    scores = logits[None].double() / temperature
    warps = TopKLogitsWarper(top_k or len(logits)), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)
    for warp in warps:
        scores = warp(None, scores)
    return scores[0].softmax(-1)


def assert_follows(tokens, shares):
    counts, expected = torch.tensor(tokens).bincount(minlength=len(shares)), shares * len(tokens)
    assert counts[shares == 0].sum() == 0
    assert ((counts - expected).abs() <= 5 * (expected * (1 - shares)).sqrt() + 2).all()
