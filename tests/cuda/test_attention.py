import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.local.cuda.tasks import Gpu, cut_tasks, tilings
from backends.local.device_ops import ops_for
from backends.local.ops import HeadShape
from backends.local.tiles import spans_of
from tests.cuda.conftest import IS_REAL
from tests.support.kernels import attention_error

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# The dtype, the group and the key heads, the sizes of keys and values, and the softcap.
VARIANTS = [(torch.float32, (3, 2), (24, 40), None), (torch.float16, (1, 1), (16, 16), 1.5)]
if IS_REAL:  # Triton's interpreter has no bfloat16, and is slow.
    VARIANTS += [
        (torch.bfloat16, (4, 8), (128, 128), None),
        (torch.bfloat16, (3, 3), (64, 64), None),
        (torch.bfloat16, (2, 4), (256, 256), 50.0),
        (torch.float16, (40, 1), (80, 80), None),
    ]


@pytest.mark.parametrize(("dtype", "heads", "sizes", "softcap"), VARIANTS)
@settings(max_examples=25 if IS_REAL else 12)
@given(
    seed=st.integers(0, 99),
    spans=st.lists(
        st.tuples(st.sampled_from([1, 2, 45, 140]), st.sampled_from([0, 1, 63, 300, 1100])),
        min_size=1,
        max_size=5 if IS_REAL else 2,
    ),
    window=st.sampled_from([None, 1, 70, 400]),
    is_causal=st.booleans(),
)
def test_attention(worker, dtype, heads, sizes, softcap, **case):
    case |= {"heads": heads, "sizes": sizes, "softcap": softcap}
    error = worker.call(lambda: attention_error(ops_for(worker.device, dtype), **case))
    assert error < TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("rows", "others"), [(1, 0), (1, 16), (8, 0)], ids=["alone", "beside others", "with a draft"]
)
def test_a_long_context_is_spread_over_the_whole_gpu(rows, others):
    shape = HeadShape(32, 8, 128, 128, torch.bfloat16)
    narrow, _ = tilings(shape, Gpu(132, 227 * 2**10))
    spans = spans_of([1] * others + [rows], [100] * others + [32_000])
    tasks = cut_tasks(spans, shape, narrow, is_causal=True)
    lengths, parts = tasks[:, 3], tasks[:, 6]
    assert (lengths / parts).max() < 1100
    assert np.flatnonzero(parts > 1).max() < narrow.most_parts, "each has room for its sums"
