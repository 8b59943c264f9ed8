"""Machines that count a text's characters, and the outlines that a backend gets in their place.

The form of an outline matters. xgrammar computes a mask in microseconds for a right-recursive rule
or a repeated class, and in tens of milliseconds for a repeated choice such as `(plain | escape)*`.
It compiles a counted class a hundred times faster if the class is negated and a literal follows.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import NamedTuple

from gateway.constraints.grammar.characters import Ranges, holds, intersection, size, union
from gateway.constraints.grammar.rules import At, Choice, Class, Machine, Repeat, Rule, Rules
from gateway.constraints.grammar.rules import Sequence as Symbols
from gateway.constraints.text.automaton import State
from gateway.constraints.text.spelling import Spelling

# In the units of `_compile_cost`.
_PRINTED_COST = 200
_MOST_PRINTED_COST = 2000
# So few replies reach a larger bound that it is cheaper to catch those than to print it.
_LONGEST_PRINTED_BOUND = 500
_LETTERS = ((0x41, 0x5A), (0x61, 0x7A))

Lengths = tuple[int, int | None]
"""How many more characters a text must have, and may have."""


def _shorter(least: int, most: int | None) -> Lengths:
    return max(least - 1, 0), most and most - 1


@dataclass(frozen=True, eq=False)
class Run(Machine[Lengths]):
    """Characters of one class and then a closer. An escape counts as the character it spells."""

    plain: Ranges
    escapes: Rule | None
    closer: str

    def steps(self, state: Lengths) -> Iterator[Symbols]:
        least, most = state
        if least == 0:
            yield (self.closer,)
        if most != 0:
            following = At(self, _shorter(least, most))
            yield Class(self.plain), following
            if self.escapes:
                yield "\\", self.escapes, following

    def outline(self, state: Lengths, *, is_retry: bool) -> list[Symbols] | None:
        """It counts up to the first escape."""
        least, most = state
        if state in ((0, None), (0, 0)):
            return None
        plain, uncounted = Class(self.plain, is_printed_negated=True), At(self, (0, None))
        most = None if most and most > _LONGEST_PRINTED_BOUND else most
        if least <= 1 and most is None:
            return list(self.steps((least, None)))
        options: list[Symbols] = [(Repeat(plain, least, most), self.closer)]
        if self.escapes:
            options.append((Repeat(plain, 0, most and most - 1), "\\", self.escapes, uncounted))
        return options


class Place(NamedTuple):
    node: int
    least: int = 0
    most: int | None = None


@dataclass
class _Node:
    accepts: bool
    moves: list[tuple[Symbols, int]]
    cost: float
    shortest: float = 0
    longest: float = math.inf
    """Bounds on the number of characters from here to an accepting node."""


@dataclass(eq=False)
class Automaton(Machine[Place]):
    """The texts of a deterministic automaton that have a length within bounds, and a closer."""

    closer: str
    start: Place
    nodes: list[_Node] = field(default_factory=list)
    """The exact nodes, and after them one for each kind of them, with its long counts forgotten."""
    merged: list[int] = field(default_factory=list)
    """For each exact node, the one that stands for its kind."""

    def is_live(self, place: Place) -> bool:
        node, most = self.nodes[place.node], math.inf if place.most is None else place.most
        return node.shortest <= min(most, node.longest) and place.least <= node.longest

    def steps(self, state: Place) -> Iterator[Symbols]:
        # The closer goes inside: xgrammar is slow on tokens that run past the end of a rule.
        if self.nodes[state.node].accepts and state.least == 0:
            yield (self.closer,)
        for spelled, following in self._moves(state):
            yield *spelled, At(self, following)

    def outline(self, state: Place, *, is_retry: bool) -> list[Symbols] | None:
        """A text that has been taken back is exact for as far ahead as can be printed."""
        if self._is_small or state.node >= len(self.merged):
            return None
        exact = frozenset(() if state == self.start else self._nearest(state)[0])
        return [(At(_Outline(self, exact), state),)]

    @cached_property
    def _is_small(self) -> bool:
        return self._nearest(self.start)[1]

    def _moves(self, place: Place) -> Iterator[tuple[Symbols, Place]]:
        least, most = _shorter(place.least, place.most)
        for spelled, target in self.nodes[place.node].moves if place.most != 0 else ():
            # A bound that can no longer be reached is dropped, so that places merge.
            node = self.nodes[target]
            is_bound = most is not None and most < node.longest
            following = Place(target, least * (least > node.shortest), most if is_bound else None)
            if self.is_live(following):
                yield spelled, following

    def _nearest(self, start: Place) -> tuple[list[Place], bool]:
        """As many of the places ahead as can be printed, and whether those are all."""
        places, seen, cost = [start], {start}, 0.0
        for count, place in enumerate(places):
            if (cost := cost + self.nodes[place.node].cost) > _PRINTED_COST:
                return places[:count], False
            for _, following in self._moves(place):
                places += [following] * (following not in seen)
                seen.add(following)
        return places, True


@dataclass(frozen=True, eq=False)
class _Outline(Machine[Place]):
    automaton: Automaton
    exact: frozenset[Place]

    def steps(self, state: Place) -> Iterator[Symbols]:
        if state not in self.exact:
            yield (At(self.automaton, Place(self.automaton.merged[state.node])),)
            return
        for *spelled, last in self.automaton.steps(state):
            yield *spelled, At(self, last.state) if isinstance(last, At) else last


def automaton(
    rules: Rules, states: list[State], lengths: Lengths, spelling: Spelling
) -> Automaton | None:
    """None if even the outline would take a backend too long to compile."""
    escapes = cache(partial(spelling.escapes, rules))

    def node(accepts: bool, moves: dict[int, Ranges]) -> _Node:
        spelled: list[tuple[Symbols, int]] = []
        for target, ranges in moves.items():
            plain, escaped = spelling.plain(ranges), escapes(ranges)
            spelled += [((Class(plain),), target)] if plain else []
            spelled += [(("\\", escaped), target)] if escaped else []
        return _Node(accepts, spelled, _compile_cost(_all_of(moves.values())))

    machine = Automaton(spelling.closer, Place(0, *lengths))
    machine.nodes = [node(state.accepts, state.moves) for state in states]
    _measure(machine.nodes)
    machine.merged = [len(states) + state.kin for state in states]
    kinds: defaultdict[int, list[State]] = defaultdict(list)
    for state in states:
        kinds[state.kin].append(state)
    for members in kinds.values():
        moves: defaultdict[int, list[Ranges]] = defaultdict(list)
        for target, ranges in (move for member in members for move in member.moves.items()):
            if machine.nodes[target].shortest < math.inf:
                moves[machine.merged[target]].append(ranges)
        merged = {target: _all_of(ranges) for target, ranges in moves.items()}
        machine.nodes.append(node(any(member.accepts for member in members), merged))
    cost = sum(each.cost for each in machine.nodes[len(states) :])
    return machine if cost <= _MOST_PRINTED_COST else None


def any_character(rules: Rules, ranges: Ranges, spelling: Spelling) -> Class | Choice:
    plain, escapes = Class(spelling.plain(ranges)), spelling.escapes(rules, ranges)
    return Choice(((plain,), ("\\", escapes))) if escapes else plain


def _all_of(sets: Iterable[Ranges]) -> Ranges:
    return union(span for ranges in sets for span in ranges)


def _compile_cost(ranges: Ranges) -> float:
    """About the milliseconds that xgrammar spends on a state, with 128,000 tokens to try."""
    if size(intersection(ranges, _LETTERS)) >= 20:
        return 20 if holds(ranges, ord(" ")) else 5
    return 1 if size(ranges) > 2 else 0.1


def _measure(nodes: list[_Node]) -> None:
    """Sets each node's bounds on the length of what follows."""
    sources: defaultdict[int, set[int]] = defaultdict(set)
    for number, node in enumerate(nodes):
        node.shortest = 0 if node.accepts else math.inf
        for _, target in node.moves:
            sources[target].add(number)
    live = [number for number, node in enumerate(nodes) if node.accepts]
    for number in live:
        for source in sources[number]:
            if nodes[source].shortest == math.inf:
                nodes[source].shortest = nodes[number].shortest + 1
                live.append(source)
    # A node that leads to a cycle is never finished, and so keeps its infinite bound.
    targets = {n: {t for _, t in nodes[n].moves if nodes[t].shortest < math.inf} for n in live}
    waiting = {number: len(own) for number, own in targets.items()}
    finished = [number for number, count in waiting.items() if not count]
    for number in finished:
        nodes[number].longest = max((nodes[t].longest + 1 for t in targets[number]), default=0)
        for source in sources[number]:
            waiting[source] -= 1
            finished += [source] * (not waiting[source])
    for node in nodes:
        node.longest = node.longest if node.shortest < math.inf else -1
