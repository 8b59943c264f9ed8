"""Folds an automaton's chains of states into counted runs, and estimates its time to compile.

xgrammar tries the whole vocabulary in each state of a grammar, so a state for each length is slow
to compile. A counted class costs about as much as one state, but only if the class is negated, has
few ranges, and is followed by a literal that starts outside it. Costs here are xgrammar's
milliseconds with 128,000 tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from gateway.constraints.ebnf import Ranges
from gateway.constraints.text.automaton import Run, State
from gateway.constraints.text.characters import complement, holds, intersection, size, union
from gateway.constraints.text.spelling import Spelling

_LETTERS = ((0x41, 0x5A), (0x61, 0x7A))
_MAX_RUN_RANGES = 16
# Each character that can end a run needs its own copy of the run.
_MAX_EXITS = 4
_SHORTEST_RUN = 6
LONGEST_EXACT_MINIMUM = 20
"""A minimum that counts escapes needs a grammar of quadratic size."""


@dataclass(frozen=True)
class Folded:
    states: dict[int, State]
    """The first is the start."""
    cost: float
    miscounts: bool
    """Whether one of its runs can't count its escapes."""


def miscounts(run: Run, spelling: Spelling) -> bool:
    """Whether the run has escapes, and a bound that no small grammar can hold them to."""
    has_bound = run.most is not None or run.least > LONGEST_EXACT_MINIMUM
    return has_bound and spelling.plain(run.ranges) != run.ranges


def fold(
    states: Sequence[State], spelling: Spelling, max_cost: float, *, may_miscount: bool
) -> Folded | None:
    """The states with their chains as runs, or None if they cost too much to compile."""
    queue, seen, folded = [0], {0}, {}
    cost, any_miscounts = 0.0, False
    for number in queue:
        state = states[number]
        for ranges in () if state.run else state.moves.values():
            chain = _chain(states, number, ranges)
            if not chain or not chain.run or not is_fast(chain, spelling):
                continue
            if may_miscount or not miscounts(chain.run, spelling):
                state = chain
                break
        folded[number] = state
        if state.run:
            any_miscounts |= miscounts(state.run, spelling)
            has_escapes = spelling.plain(state.run.ranges) != state.run.ranges
            cost += _cost(state.run.ranges) * (_exits(state) + has_escapes)
        else:
            cost += _cost(union(span for ranges in state.moves.values() for span in ranges))
        if cost > max_cost:
            return None
        queue += [target for target in state.moves if target not in seen]
        seen.update(state.moves)
    return Folded(folded, cost, any_miscounts)


def is_fast(state: State, spelling: Spelling) -> bool:
    """Whether the state has a run in the form that xgrammar handles quickly."""
    if not state.run or not (plain := spelling.plain(state.run.ranges)):
        return False
    if state.accepts and (not spelling.closer or holds(plain, ord(spelling.closer[0]))):
        return False
    is_literal = all(spelling.plain(ranges) == ranges for ranges in state.moves.values())
    has_few_ranges = len(complement(plain)) <= _MAX_RUN_RANGES
    # A run of one character would hide forced text from jumping forward.
    return is_literal and has_few_ranges and size(plain) > 1 and _exits(state) <= _MAX_EXITS


def _chain(states: Sequence[State], number: int, ranges: Ranges) -> State | None:
    """One state for the chain that `ranges` leads along, if it has the same exits throughout."""
    exits: State | None = None
    least = most = 0
    while most <= len(states):
        state = states[number]
        following = next((target for target, own in state.moves.items() if own == ranges), None)
        own_exits = replace(state, moves={t: r for t, r in state.moves.items() if t != following})
        if exits is None and (own_exits.accepts or own_exits.moves):
            exits, least = own_exits, most
        if state.run or exits not in (None, own_exits):
            return None
        if exits and following in (None, number):
            run = Run(ranges, least, most if following is None else None)
            return replace(exits, run=run) if most >= _SHORTEST_RUN else None
        if following is None:
            return None
        number, most = following, most + 1
    return None


def _exits(state: State) -> int:
    return state.accepts + sum(map(size, state.moves.values()))


@lru_cache(maxsize=1024)
def _cost(ranges: Ranges) -> float:
    """What a state costs that allows these characters. Most tokens are a space and letters."""
    for_ranges = len(ranges) / 30
    if size(intersection(ranges, _LETTERS)) < 20:
        return for_ranges + 1.5
    return for_ranges + (45 if holds(ranges, ord(" ")) else 12)
