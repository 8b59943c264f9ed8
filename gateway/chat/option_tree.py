"""The options of a choice as a tree of tokens, which is scored best first and only as needed.

The probability of an option's first tokens is an upper bound on that of the whole option. So an
option needs no more scoring once its bound is below the score of one that is known whole.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field

from backends.base import Branch, BranchScores
from schemas.generation import LOWEST_LOGPROB

Score = Callable[[Sequence[Branch]], Awaitable[list[BranchScores]]]

MOST_POSITIONS = 256
"""A search that has scored this many positions settles for the best option that it knows whole."""
# On a tree this small, a second pass would cost more than the positions that it could save.
_SMALL_TREE = 6
# Later rounds may score this many times the positions so far, so a hard case takes few passes.
_GROWTH = 2
_FEWEST_POSITIONS = 4


@dataclass(eq=False)
class _Node:
    """The position after some first tokens of one or more options."""

    tokens: Sequence[int]
    """Those of any option that passes through here. The first `depth` lead to this position."""
    depth: int
    children: dict[int, _Node] = field(default_factory=dict)
    logprobs: dict[int, float] = field(default_factory=dict)
    """Of each child's token. Empty until the position is scored."""


class OptionTree:
    """What is known about the options after one context. Replies to that context share it."""

    def __init__(self, branch: Branch, score: Score) -> None:
        """The branch's continuations are the options, each with the token that ends it."""
        self.cached_tokens: int | None = None
        self._branch, self._score = branch, score
        self._lock = asyncio.Lock()
        self._root = _Node((), 0)
        self._size = 0
        self._paths = [self._insert(tokens) for tokens in branch.continuations]
        self._depths = [0] * len(self._paths)
        self._bounds = [0.0] * len(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def token_logprobs(self, option: int) -> list[float]:
        """The log-probability of each token of an option that `search` has returned."""
        steps = zip(self._paths[option], self._branch.continuations[option], strict=True)
        return [node.logprobs[token] for node, token in steps]

    async def search(self, offsets: Sequence[float], margin: float = 0) -> dict[int, float]:
        """The best options and their log-probabilities, in the options' order.

        An option ranks by its log-probability plus its offset. Those within `margin` of the first
        are returned too.
        """

        def rank(option: int) -> float:
            return self._bounds[option] + offsets[option]

        async with self._lock:
            options, spent = range(len(self._paths)), 0
            if not self._root.logprobs:
                is_small = self._size <= _SMALL_TREE
                await self._expand(map(self._unscored, options) if is_small else [self._trunk()])
            while True:
                whole = [each for each in options if self._depths[each] == len(self._paths[each])]
                floor = max(map(rank, whole), default=-float("inf")) - margin
                rivals = [each for each in options if self._unscored(each) and rank(each) >= floor]
                if not rivals or (whole and spent >= MOST_POSITIONS):
                    return {each: self._bounds[each] for each in whole if rank(each) >= floor}
                # Until one option is known whole, nothing tells which others are worth scoring.
                allowance = max(_FEWEST_POSITIONS, _GROWTH * spent) if whole else 1
                paths = self._affordable(
                    sorted(rivals, key=rank, reverse=True), min(allowance, MOST_POSITIONS - spent)
                )
                spent += len({node for path in paths for node in path})
                await self._expand(paths)

    def _insert(self, tokens: Sequence[int]) -> list[_Node]:
        """Adds an option, and returns the position before each of its tokens."""
        path, node = [], self._root
        for token in tokens:
            path.append(node)
            self._size += not node.children
            if token not in node.children:
                node.children[token] = _Node(tokens, node.depth + 1)
            node = node.children[token]
        return path

    def _trunk(self) -> list[_Node]:
        """The positions up to the first at which options differ."""
        first = self._paths[0]
        forks = (depth for depth, node in enumerate(first, 1) if len(node.children) > 1)
        return first[: next(forks, len(first))]

    def _unscored(self, option: int) -> list[_Node]:
        return self._paths[option][self._depths[option] :]

    def _affordable(self, options: Sequence[int], positions: int) -> list[list[_Node]]:
        """The unscored paths of as many of the first options as it takes to fill the positions."""
        paths: list[list[_Node]] = []
        taken: set[_Node] = set()
        for option in options:
            paths.append(self._unscored(option))
            taken.update(paths[-1])
            if len(taken) >= positions:
                break
        return paths

    async def _expand(self, paths: Iterable[list[_Node]]) -> None:
        """Scores every child of the paths' positions, in one call to the backend."""
        # Each path is a branch from its first position, so nothing before that is read again.
        groups: dict[_Node, dict[_Node, None]] = {}
        for path in paths:
            groups.setdefault(path[0], {}).update(dict.fromkeys(path))
        asked = {start: _last_steps(start, nodes) for start, nodes in groups.items()}
        context, images = self._branch.context, self._branch.images
        branches = [
            Branch([*context, *start.tokens[: start.depth]], continuations, images)
            for start, continuations in asked.items()
        ]
        results = await self._score(branches)
        if self.cached_tokens is None:
            self.cached_tokens = results[0].cached_tokens
        for (start, continuations), scores in zip(asked.items(), results, strict=True):
            for tokens, logprobs in zip(continuations, scores.logprobs, strict=True):
                node = start
                for token, logprob in zip(tokens, logprobs, strict=True):
                    node.logprobs[token] = max(logprob, LOWEST_LOGPROB)
                    node = node.children[token]
        self._tighten_bounds()

    def _tighten_bounds(self) -> None:
        for option, tokens in enumerate(self._branch.continuations):
            for node in self._unscored(option):
                if not node.logprobs:
                    break
                self._bounds[option] += node.logprobs[tokens[self._depths[option]]]
                self._depths[option] += 1


def _last_steps(start: _Node, nodes: dict[_Node, None]) -> list[Sequence[int]]:
    """The tokens from `start` to each child at which a walk leaves the nodes."""
    children = (child for node in nodes for child in node.children.values())
    return [child.tokens[start.depth : child.depth] for child in children if child not in nodes]
