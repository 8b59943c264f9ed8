import numpy as np
import pytest
import torch

from backends.local import kernels
from backends.local.attention import AttentionOptions, dense_attention


def reference(query, keys, values, softcap):
    group = len(query) // len(keys)
    keys, values = (each.double().repeat_interleave(group, 0) for each in (keys, values))
    scores = query.double() @ keys.mT * 0.3
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    return (scores.softmax(-1) @ values).transpose(0, 1)


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_both_attentions_equal_the_formula(loader, dtype, tolerance, softcap):
    torch.manual_seed(0)
    queries, keys, values = (torch.randn(*shape, 8).to(dtype) for shape in [(3, 4), *[(2, 90)] * 2])
    slots, bounds = np.random.default_rng(0).permutation(90), np.array([[0, 1], [1, 70], [60, 90]])

    paged = loader.worker("cpu").call(
        lambda: kernels.paged_attention(queries, keys, values, slots, bounds, 0.3, softcap)
    )

    for row, (start, end) in enumerate(bounds):
        inputs = queries[row, :, None], keys[:, slots[start:end]], values[:, slots[start:end]]
        expected = reference(*inputs, softcap)[0]
        dense = dense_attention(*inputs, None, AttentionOptions(0.3, softcap=softcap))[0]
        assert (paged[row] - expected).abs().max() < tolerance
        assert (dense - expected).abs().max() < tolerance
