"""Scores continuations on an engine that only tells what might come next."""

from collections.abc import Sequence

from backends.base import Branch, BranchScores
from backends.remote.adapter import Adapter, NextTokens
from backends.remote.workers import bounded_map
from schemas.errors import UpstreamError

Node = tuple[int, tuple[int, ...]]
"""A branch's place, and the start of some of its continuations."""

_ROUNDING = 1e-3


async def score_branches(
    engine: Adapter, branches: Sequence[Branch], scope: str
) -> list[BranchScores]:
    """One request for each node of each branch's trie, depth first, so that caches stay warm."""
    wanted: dict[Node, dict[int, None]] = {}
    for place, branch in enumerate(branches):
        for tokens in sorted(map(tuple, branch.continuations)):
            for depth, token in enumerate(tokens):
                wanted.setdefault((place, tokens[:depth]), {})[token] = None

    async def ask(node: Node) -> NextTokens:
        place, stem = node
        given = await engine.next_tokens([*branches[place].context, *stem], wanted[node], scope)
        logprobs = {token: given.logprobs[token] for token in wanted[node]}
        if not all(logprob < _ROUNDING for logprob in logprobs.values()):
            raise UpstreamError("The upstream's scores are not log-probabilities.")
        return NextTokens(logprobs, given.cached_tokens)

    # The first fills the engine's cache with what the others share.
    first, *others = wanted
    results = [await ask(first), *await bounded_map(ask, others, engine.scores_at_once)]
    found = dict(zip(wanted, results, strict=True))
    return [
        BranchScores(
            [
                [found[place, tuple(each[:at])].logprobs[token] for at, token in enumerate(each)]
                for each in branch.continuations
            ],
            found[place, ()].cached_tokens,
        )
        for place, branch in enumerate(branches)
    ]
