"""Log-probabilities from a pass's logits. Nothing here waits for the device."""

from bisect import bisect_left

import torch
from torch import Tensor

from backends.local.runners.base import Runner
from backends.local.transfers import on_device
from schemas.generation import MAX_TOP_LOGPROBS

# On a CPU, widening all the logits at once would take longer than the model's head does.
_CPU_BLOCK_ROWS = 8


def describe(logits: Tensor, rows: list[int], tokens: Tensor, alternatives: int) -> list[Tensor]:
    """Each token's log-probability in its row, and the ids and log-probabilities of the best."""
    logprobs = logits[on_device(rows, logits.device)].log_softmax(-1, dtype=torch.float32)
    # The order of ties depends on the count, which therefore doesn't follow the batch's requests.
    count = max(alternatives, MAX_TOP_LOGPROBS) if alternatives else 0
    best, ids = logprobs.topk(min(count, logprobs.shape[1]))
    return [logprobs.gather(1, tokens[:, None])[:, 0], ids, best]


def score(logits: Tensor, cells: list[tuple[int, int]], runner: Runner) -> Tensor:
    """The log-probability of each (row, token). The cells are sorted.

    Logits in half precision would move a probability by up to 0.1 with whatever else is in the
    batch, so the runner works these cells out again in float32.
    """
    rows, tokens = on_device(cells, logits.device).T
    if (exact := runner.exact(rows, tokens)) is not None:
        # One that rounds to something else was capped or scaled after the head.
        rounded = logits[rows, tokens]
        exact = torch.where(exact.to(logits.dtype) == rounded, exact, rounded.float())
    height, parts = _CPU_BLOCK_ROWS if logits.is_cpu else len(logits), []
    for top in range(cells[0][0], cells[-1][0] + 1, height):
        own = slice(bisect_left(cells, (top, 0)), bisect_left(cells, (top + height, 0)))
        block = logits[top : top + height].to(torch.float32, copy=exact is not None)
        places = rows[own] - top, tokens[own]
        if exact is not None:
            block[places] = exact[own]
        parts.append(block.log_softmax(-1)[places])
    return torch.cat(parts)
