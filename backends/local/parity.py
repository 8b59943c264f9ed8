"""At load, every fast path is compared with the stock model, and dropped if they differ."""

import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from schemas.errors import first_line

logger = logging.getLogger(__name__)

# Relative to the spread of the expected values. Rounding stays well below; a fault is near 1.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.1}


class MismatchError(Exception):
    pass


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


@contextmanager
def attempt(consequence: str) -> Iterator[None]:
    """Any failure in the block is logged in one line, and the code after it is the fallback."""
    try:
        yield
    except Exception as error:
        logger.warning("%s: %s", consequence, first_line(error))
