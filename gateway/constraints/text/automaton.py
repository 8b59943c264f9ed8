"""Deterministic automata: how they are minimised, and how they are bounded in length."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from gateway.constraints.ebnf import Ranges
from gateway.constraints.text.characters import union

MAX_STATES = 5000


@dataclass(frozen=True)
class Node:
    accepts: bool
    moves: dict[int, int]
    """For each next node, a bit mask of the letters that lead to it."""


@dataclass(frozen=True)
class Run:
    """A counted repetition of one class of characters."""

    ranges: Ranges
    least: int
    most: int | None


@dataclass(frozen=True)
class State:
    """A node as a grammar needs it: with characters for letters."""

    accepts: bool
    moves: dict[int, Ranges]
    run: Run | None = None
    """What comes before the move, or before the end."""


@dataclass(frozen=True)
class Automaton:
    alphabet: list[Ranges]
    """The letters. Each is a set of characters that every node treats alike."""
    nodes: list[Node]
    """The first is the start. A minimal automaton that accepts nothing has none."""

    def states(self) -> list[State]:
        @cache
        def ranges(mask: int) -> Ranges:
            letters = (letter for bit, letter in enumerate(self.alphabet) if mask >> bit & 1)
            return union(span for letter in letters for span in letter)

        return [
            State(node.accepts, {target: ranges(mask) for target, mask in node.moves.items()})
            for node in self.nodes
        ]

    def within(self, shortest: int, longest: int | None) -> Automaton | None:
        """The minimal automaton for the texts of these lengths, or None if it is too large."""
        if not self.nodes or (shortest, longest) == (0, None):
            return self
        places, numbers, nodes = [(0, 0)], {(0, 0): 0}, []
        for number, length in places:
            node, moves = self.nodes[number], {}
            counted = min(length + 1, shortest) if longest is None else length + 1
            for target, mask in node.moves.items() if length != longest else ():
                if (place := (target, counted)) not in numbers:
                    numbers[place] = len(places)
                    places.append(place)
                moves[numbers[place]] = mask
            if len(places) > MAX_STATES:
                return None
            nodes.append(Node(node.accepts and length >= shortest, moves))
        return Automaton(self.alphabet, nodes).minimal()

    def minimal(self) -> Automaton:
        """The smallest automaton for the same texts. Each of its nodes leads to acceptance."""
        block_of = self._equivalent()
        if 0 not in block_of:
            return Automaton(self.alphabet, [])
        representatives, numbers, nodes = [0], {block_of[0]: 0}, []
        for number in representatives:
            moves: defaultdict[int, int] = defaultdict(int)
            for target, mask in self.nodes[number].moves.items():
                if target in block_of:
                    if block_of[target] not in numbers:
                        numbers[block_of[target]] = len(representatives)
                        representatives.append(target)
                    moves[numbers[block_of[target]]] |= mask
            nodes.append(Node(self.nodes[number].accepts, moves))
        return Automaton(self.alphabet, nodes)

    def _equivalent(self) -> dict[int, int]:
        """Hopcroft's algorithm: the block of equivalent nodes that each live node is in."""
        sources: defaultdict[int, dict[int, int]] = defaultdict(dict)
        for number, node in enumerate(self.nodes):
            for target, mask in node.moves.items():
                sources[target][number] = mask
        live = [number for number, node in enumerate(self.nodes) if node.accepts]
        block_of = dict.fromkeys(live, 0)
        for number in live:
            earlier = [source for source in sources[number] if source not in block_of]
            block_of |= dict.fromkeys(earlier, 1)
            live += earlier
        blocks = [{number for number in live if block_of[number] == block} for block in (0, 1)]
        splitters = [0, 1]
        while splitters:
            entering: defaultdict[int, int] = defaultdict(int)
            for target in blocks[splitters.pop()]:
                for source, mask in sources[target].items():
                    entering[source] |= mask
            pieces: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
            for source, mask in entering.items():
                pieces[block_of[source], mask].add(source)
            for piece in pieces.values():
                block = block_of[next(iter(piece))]
                if len(piece) == len(blocks[block]):
                    continue
                blocks[block] -= piece
                # Only the smaller half has to split the other blocks again.
                blocks[block], smaller = sorted((blocks[block], piece), key=len, reverse=True)
                block_of |= dict.fromkeys(smaller, len(blocks))
                splitters.append(len(blocks))
                blocks.append(smaller)
        return block_of
