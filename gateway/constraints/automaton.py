"""One deterministic automaton for the texts that match some expressions and miss others."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from gateway.constraints.ebnf import Ranges
from gateway.constraints.regex import (
    EVERYTHING,
    Alternation,
    Characters,
    Concatenation,
    Regex,
    Repetition,
    union,
)

# What is still to be matched. Either it is empty, or it starts with `Characters`.
_Rest = tuple[Regex, ...]
# For each expression, the ways it could go on.
_Progress = tuple[frozenset[_Rest], ...]

# Nested counts can give one state a huge number of ways to go on.
_MAX_RESTS = 1000


class _TooLargeError(Exception):
    pass


@dataclass(frozen=True)
class State:
    accepts: bool
    moves: dict[int, Ranges]
    """The characters that lead to each next state."""


def determinise(
    matching: Sequence[Regex], missing: Sequence[Regex], max_states: int
) -> dict[int, State] | None:
    """The states that lead to acceptance, starting at 0; None if there are too many."""
    try:
        return _without_dead_ends(_explore(matching, missing, max_states))
    except _TooLargeError:
        return None


def _explore(
    matching: Sequence[Regex], missing: Sequence[Regex], max_states: int
) -> dict[int, State]:
    start = tuple(_unfolded([(regex,)]) for regex in (*matching, *missing))
    numbers = {start: 0}
    queue = [start]
    states = {}
    for progress in queue:
        moves: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for span, following in _moves(progress):
            if all(following[: len(matching)]):
                if following not in numbers:
                    numbers[following] = len(queue)
                    queue.append(following)
                moves[numbers[following]].append(span)
        if len(queue) > max_states:
            raise _TooLargeError
        ended = [() in rests for rests in progress]
        accepts = all(ended[: len(matching)]) and not any(ended[len(matching) :])
        states[numbers[progress]] = State(accepts, {to: union(by) for to, by in moves.items()})
    return states


def _unfolded(rests: Iterable[_Rest]) -> frozenset[_Rest]:
    pending, seen, ready = list(rests), set(), set()
    while pending:
        if (rest := pending.pop()) in seen:
            continue
        seen.add(rest)
        if len(seen) > _MAX_RESTS:
            raise _TooLargeError
        match rest[0] if rest else None:
            case Concatenation(items):
                pending.append(items + rest[1:])
            case Alternation(options):
                pending += [(option, *rest[1:]) for option in options]
            case Repetition(item, least, most):
                if least == 0:
                    pending.append(rest[1:])
                if most != 0:
                    fewer = Repetition(item, max(least - 1, 0), most and most - 1)
                    pending.append((item, fewer, *rest[1:]))
            case _:
                ready.add(rest)
    return frozenset(ready)


def _moves(progress: _Progress) -> Iterable[tuple[tuple[int, int], _Progress]]:
    """Splits the characters into spans that all the expressions treat alike."""
    heads = [
        [(rest[0].ranges, rest[1:]) for rest in rests if rest and isinstance(rest[0], Characters)]
        for rests in progress
    ]
    sets = [EVERYTHING, *(ranges for each in heads for ranges, _ in each)]
    edges = sorted({edge for ranges in sets for low, high in ranges for edge in (low, high + 1)})
    for low, end in pairwise(edges):
        if _holds(EVERYTHING, low):
            taken = ([rest for ranges, rest in each if _holds(ranges, low)] for each in heads)
            yield (low, end - 1), tuple(map(_unfolded, taken))


def _holds(ranges: Ranges, code: int) -> bool:
    return any(low <= code <= high for low, high in ranges)


def _without_dead_ends(states: dict[int, State]) -> dict[int, State]:
    live = {number for number, state in states.items() if state.accepts}
    while more := {n for n, s in states.items() if n not in live and not live.isdisjoint(s.moves)}:
        live |= more
    return {
        number: State(state.accepts, {to: by for to, by in state.moves.items() if to in live})
        for number, state in states.items()
        if number in live
    }
