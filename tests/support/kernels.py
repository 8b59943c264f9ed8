"""Checks of any device's kernels against the formulas, in float64."""

import numpy as np
import torch

from backends.local.ops import AttentionOptions


def attention_error(ops, seed, spans, heads, sizes, window, softcap, is_causal):
    """`spans` has each sequence's count of rows, and how many tokens it has before them."""
    torch.manual_seed(seed)
    spans = [(rows, rows + before * is_causal) for rows, before in spans]
    (group, key_heads), capacity = heads, sum(length for _, length in spans)
    slots = np.random.default_rng(seed).permutation(capacity + 1)[:-1]
    queries = torch.randn(sum(rows for rows, _ in spans), group * key_heads, sizes[0]).to(ops.dtype)
    keys, values = (torch.full((capacity + 1, key_heads, size), torch.nan) for size in sizes)
    keys[slots], values[slots] = (torch.randn(capacity, key_heads, size) for size in sizes)
    keys, values = keys.to(ops.dtype), values.to(ops.dtype)

    plan = ops.plan(slots, spans, group, is_causal=is_causal)
    arrays = map(ops.array, (queries, keys, values))
    actual = ops.tensor(ops.attend(*arrays, plan, AttentionOptions(0.3, window, softcap)))

    expected, paths = [], torch.tensor(slots).split([length for _, length in spans])
    for own, path in zip(queries.split([rows for rows, _ in spans]), paths, strict=True):
        its_keys, its_values = (
            x[path].double().repeat_interleave(group, 1) for x in (keys, values)
        )
        scores = torch.einsum("qhd,khd->hqk", own.double(), its_keys) * 0.3
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        ages = torch.arange(len(path) - len(own), len(path))[:, None] - torch.arange(len(path))
        is_hidden = (ages.abs() >= (window or 2**30)) | ((ages < 0) & is_causal)
        weights = scores.masked_fill(is_hidden, -torch.inf).softmax(-1)
        expected.append(torch.einsum("hqk,khd->qhd", weights, its_values))
    return (actual - torch.cat(expected)).abs().max().item()
