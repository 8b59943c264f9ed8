"""Scores continuations on an engine that only tells what might come next."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from backends.base import Branch, BranchScores
from backends.remote.adapter import Adapter, BatchLimits, NextTokens, Position
from backends.remote.workers import bounded_map
from schemas.errors import UpstreamError

Node = tuple[int, tuple[int, ...]]
"""A branch's place, and the start of some of its continuations."""
_Batch = list[tuple[Node, Position]]

_ROUNDING = 1e-3
# Each position repeats its whole context, so this bounds a request's size.
_BATCH_TOKENS = 2**18


async def score_branches(
    engine: Adapter, branches: Sequence[Branch], scope: str
) -> list[BranchScores]:
    """Asks about each node of each branch's trie, in as few requests as the engine takes."""
    limits = engine.batch_limits
    logprobs: defaultdict[Node, dict[int, float]] = defaultdict(dict)
    cached: dict[Node, int] = {}

    async def ask(batch: _Batch) -> None:
        results = await engine.next_tokens([position for _, position in batch], scope)
        for (node, position), given in zip(batch, results, strict=True):
            logprobs[node] |= _wanted(position, given)
            cached.setdefault(node, given.cached_tokens)

    # The first fills the engine's cache with what the others share.
    first, *others = _positions(branches, limits.wanted)
    await ask([first])
    await bounded_map(ask, list(_batches(others, limits)), limits.at_once)
    return [
        BranchScores(
            [
                [logprobs[place, tuple(each[:at])][token] for at, token in enumerate(each)]
                for each in branch.continuations
            ],
            cached[place, ()],
        )
        for place, branch in enumerate(branches)
    ]


def _positions(branches: Sequence[Branch], most_wanted: int) -> Iterator[tuple[Node, Position]]:
    """The tries' nodes, depth first, so that caches stay warm."""
    children: dict[Node, dict[int, None]] = {}
    for place, branch in enumerate(branches):
        for tokens in sorted(map(tuple, branch.continuations)):
            for depth, token in enumerate(tokens):
                children.setdefault((place, tokens[:depth]), {})[token] = None
    for (place, stem), own in children.items():
        wanted = list(own)
        for start in range(0, len(wanted), most_wanted):
            part = wanted[start : start + most_wanted]
            yield (place, stem), Position(branches[place].context, stem, part)


def _batches(asked: _Batch, limits: BatchLimits) -> Iterator[_Batch]:
    batch: _Batch = []
    wanted: set[int] = set()
    size = 0
    for node, position in asked:
        wanted.update(position.wanted)
        size += len(position)
        is_full = len(batch) == limits.positions or len(wanted) > limits.wanted
        if batch and (is_full or size > _BATCH_TOKENS):
            yield batch
            batch, wanted, size = [], set(position.wanted), len(position)
        batch.append((node, position))
    if batch:
        yield batch


def _wanted(position: Position, given: NextTokens) -> dict[int, float]:
    logprobs = {token: given.logprobs[token] for token in position.wanted}
    if not all(logprob < _ROUNDING for logprob in logprobs.values()):
        raise UpstreamError("The upstream's scores are not log-probabilities.")
    return logprobs
