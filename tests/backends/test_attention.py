import numpy as np
import pytest
import torch

from backends.base import Branch
from backends.local import kernels
from backends.local.attention import AttentionOptions, dense_attention
from backends.local.runners.flat import FlatRunner
from tests.support.models import load_backend, load_stock, save_tiny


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
    loader.worker("cpu").call(kernels.share_threads)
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


async def test_a_large_key_bias_costs_no_precision_in_bfloat16(loader, tmp_path):
    slow_rope = {"rope_type": "default", "rope_theta": 1e15}
    model = load_stock(save_tiny(tmp_path, "qwen2", rope_parameters=slow_rope))
    for layer in model.model.layers:
        for projection, bias in ((layer.self_attn.k_proj, 128), (layer.self_attn.q_proj, 16)):
            projection.bias.view(-1, 8)[:, 3] = bias
            projection.weight.view(-1, 8, 32)[:, 3] = 0
    model.save_pretrained(tmp_path)
    tokens = list(range(100))
    expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)[tokens[:-1], tokens[1:]]

    backend = load_backend(loader, str(tmp_path), dtype="bfloat16")
    (scores,) = await backend.score([Branch(tokens[:1], [tokens[1:]])])

    assert isinstance(backend.engine.runner, FlatRunner)
    assert (torch.tensor(scores.logprobs[0]) - expected).abs().mean() < 0.1
