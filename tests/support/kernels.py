"""Checks of any device's kernels against the formulas, in float64."""

from dataclasses import replace

import numpy as np
import torch

from backends.local.ops import AttentionOptions, HeadShape
from backends.local.parity import attention_formula
from backends.local.tiles import spans_of


def attention_error(ops, seed, spans, heads, sizes, window, softcap, is_causal):
    """`spans` has each sequence's count of rows, and how many tokens it has before them."""
    torch.manual_seed(seed)
    rows, lengths = zip(*((rows, rows + before * is_causal) for rows, before in spans), strict=True)
    (group, key_heads), capacity, spans = heads, sum(lengths), spans_of(rows, lengths)
    slots = np.random.default_rng(seed).permutation(capacity + 1)[:-1]
    queries = torch.randn(sum(rows), group * key_heads, sizes[0])
    keys, values = (torch.full((capacity + 1, key_heads, size), torch.nan) for size in sizes)
    keys[slots], values[slots] = (torch.randn(capacity, key_heads, size) for size in sizes)
    inputs = [each.to(ops.dtype) for each in (queries, keys, values)]

    plan = ops.plan(ops.indices(slots), spans, HeadShape.of(*inputs), is_causal=is_causal)
    arrays = (ops.array(each.to(getattr(ops, "device", "cpu"))) for each in inputs)
    options = AttentionOptions(0.3, window, softcap)
    actual = ops.tensor(ops.attend(*arrays, plan, options)).cpu()

    expected = attention_formula(*inputs, replace(plan, slots=slots), spans, options)
    return (actual - expected).abs().max().item()
