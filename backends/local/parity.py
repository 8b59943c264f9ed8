"""At load, every fast path is compared with the stock model, and dropped if they differ."""

import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from transformers import PreTrainedModel

from backends.local.ops import AttentionOptions, Plan
from backends.local.tiles import Spans
from schemas.errors import SetupError, first_line

logger = logging.getLogger(__name__)

_HALVES = (torch.bfloat16, torch.float16)
# The mean error, relative to the spread of the expected values.
_TOLERANCE = {torch.float32: 2e-4, **dict.fromkeys(_HALVES, 0.1)}


class MismatchError(Exception):
    pass


class HalfOverflowError(SetupError):
    def __init__(self) -> None:
        super().__init__("it overflows in float16; set --dtype to bfloat16 or float32")


class _Widening(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Taking a view rounds nothing, and widening first would copy a whole bank of experts.
        if not func.is_view or func.overloadpacket is torch.ops.aten.to:
            args, kwargs = tree_map(_widened, (args, kwargs))
        return func(*args, **kwargs or {})


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


@contextmanager
def in_float32() -> Iterator[None]:
    """Runs a half-precision model in float32, widening each weight only while it is in use.

    In half precision, rounding alone moves logits by a few percent, and so would hide a fault.
    """
    # Outside inference mode, a convolution compares its dtypes before we can widen them.
    with torch.inference_mode(), _Widening():  # type: ignore[no-untyped-call]
        yield


def probe_tokens(model: PreTrainedModel, count: int) -> list[int]:
    """Low ids are common tokens, but the very lowest are often control tokens."""
    size = min(model.config.get_text_config().vocab_size, 2000)
    return random.Random(count).choices(range(size // 2, size), k=count)


def require_close(
    actual: Tensor, expected: Tensor, dtype: torch.dtype, least_spread: float = 1e-6
) -> None:
    # Some models rule tokens out with -inf or the dtype's minimum.
    real = expected > torch.finfo(expected.dtype).min
    actual, expected = actual[real].float(), expected[real].float()
    error = float((actual - expected).abs().mean() / expected.std().clamp_min(least_spread))
    if not error <= _TOLERANCE[dtype]:
        raise MismatchError(f"its results differ from the stock model's by {error:.2%}")


def require_no_overflow(results: Tensor, dtype: torch.dtype) -> None:
    """Raises if the stock model's results show that float16 is too narrow for it."""
    if dtype == torch.float16 and not results.amax(-1).isfinite().all():
        raise HalfOverflowError


def attention_formula(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    plan: Plan,
    spans: Spans,
    options: AttentionOptions,
) -> Tensor:
    """What `Ops.attend` must give, on the CPU and in float64. The plan's tiles are not read."""
    results, (behind, ahead) = [], plan.reach(options)
    for row, rows, path, length in spans.tolist():
        own = queries[row : row + rows].double().unflatten(1, (keys.shape[1], -1))
        slots = plan.slots[path : path + length]
        scores = torch.einsum("qhgd,khd->hgqk", own, keys[slots].double()) * options.scale
        if options.softcap:
            scores = (scores / options.softcap).tanh() * options.softcap
        ages = torch.arange(length - rows, length)[:, None] - torch.arange(length)
        weights = scores.masked_fill((ages > behind) | (ages < -ahead), -torch.inf).softmax(-1)
        results.append(torch.einsum("hgqk,khd->qhgd", weights, values[slots].double()))
    return torch.cat(results).flatten(1, 2)


@contextmanager
def attempt(consequence: str, level: int = logging.WARNING) -> Iterator[None]:
    """Any failure in the block is logged in one line, and the code after it is the fallback."""
    try:
        yield
    except Exception as error:
        logger.log(level, "%s: %s", consequence, first_line(error))
