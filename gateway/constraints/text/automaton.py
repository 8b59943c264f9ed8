"""One deterministic automaton for the texts that match some expressions and miss others.

A state is a set of threads, each of them a way that the match could go on. A lookahead is a set of
threads too, which the thread that met it carries along until it is decided. A lookbehind runs
beside the match from the start of the text.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from gateway.constraints.grammar.characters import EVERYTHING, Ranges, holds, union
from gateway.constraints.text.regex import (
    ANY_CHARACTER,
    ANYTHING,
    Alternation,
    Characters,
    Concatenation,
    Look,
    Regex,
    Repetition,
    parts,
)

_Rest = tuple[Regex | tuple[Repetition, int], ...]
"""What is still to be matched. A repetition comes with the number of rounds that it has made."""
_Condition = tuple[bool, "_Threads"]
"""An undecided lookahead: whether it is negated, and its progress."""
_Thread = tuple[_Rest, frozenset[_Condition]]
_Threads = frozenset[_Thread]
_Progress = tuple[_Threads, tuple[_Threads, ...]]
"""The threads of the match, and those of each lookbehind."""

_MAX_STATES = 3000
# Nested counts can give each state a huge number of threads.
_MAX_THREADS = 400_000
_LONG_COUNT = 8
_NO_CONDITIONS: frozenset[_Condition] = frozenset()
_ANY_REST: _Threads = frozenset(
    {((), _NO_CONDITIONS), ((ANY_CHARACTER, (ANYTHING, 0)), _NO_CONDITIONS)}
)


class _TooLargeError(Exception):
    pass


@dataclass(frozen=True)
class State:
    accepts: bool
    moves: dict[int, Ranges]
    """The characters that lead to each next state."""
    kin: int
    """Equal for states that differ only in how far a long repetition has counted."""


def determinise(matching: Sequence[Regex], missing: Sequence[Regex]) -> list[State] | None:
    """The states, of which the first is the start. None if there are too many."""
    ended = Look(ANY_CHARACTER, is_behind=False, is_negated=True)
    demands = [
        Look(Concatenation((regex, ended)), is_behind=False, is_negated=is_negated)
        for regexes, is_negated in ((matching[1:], False), (missing, True))
        for regex in regexes
    ]
    try:
        return _Explorer(Concatenation((*demands, matching[0]))).explore()
    except _TooLargeError:
        return None


class _Explorer:
    def __init__(self, regex: Regex) -> None:
        nodes = dict.fromkeys(parts(regex))
        self._regex = regex
        self._behind = [node for node in nodes if isinstance(node, Look) and node.is_behind]
        inside = (node for look in self._behind for node in parts(look.item))
        if any(isinstance(node, Look) and not node.is_behind for node in inside):
            raise _TooLargeError
        self._letters = _partition({n.ranges for n in nodes if isinstance(n, Characters)})
        self._work = 0

    def explore(self) -> list[State]:
        queue = [
            self._settled(
                [((self._regex,), _NO_CONDITIONS)],
                [[((ANYTHING, look.item), _NO_CONDITIONS)] for look in self._behind],
            )
        ]
        numbers, states = {queue[0]: 0}, []
        kinds: dict[Hashable, int] = {}
        for threads, behind in queue:
            moves: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
            for ranges in self._letters:
                code = ranges[0][0]
                if moved := _moved(threads, code):
                    following = self._settled(moved, [_moved(each, code) for each in behind])
                    if following not in numbers:
                        numbers[following] = len(queue)
                        queue.append(following)
                    moves[numbers[following]] += ranges
            if len(queue) > _MAX_STATES:
                raise _TooLargeError
            kin = kinds.setdefault((_uncounted(threads), *map(_uncounted, behind)), len(kinds))
            states.append(State(_accepts(threads), {n: union(r) for n, r in moves.items()}, kin))
        return states

    def _settled(self, threads: list[_Thread], behind: list[list[_Thread]]) -> _Progress:
        met: set[Look] = set()
        tracked = []
        for look, own in zip(self._behind, behind, strict=True):  # Inner ones come first.
            tracked.append(self._unfolded(own, met))
            if _accepts(tracked[-1]) != look.is_negated:
                met.add(look)
        return self._unfolded(threads, met), tuple(tracked)

    def _unfolded(self, threads: Iterable[_Thread], met: set[Look]) -> _Threads:
        """The same ways to go on, each either at its end or before a character."""
        pending = []
        for rest, conditions in threads:
            unfolded = ((is_negated, self._unfolded(own, met)) for is_negated, own in conditions)
            if (undecided := _undecided(unfolded)) is not None:
                pending.append((rest, undecided))
        seen, ready = set(), set()
        while pending:
            if (thread := pending.pop()) in seen:
                continue
            seen.add(thread)
            self._work += 1
            if self._work > _MAX_THREADS:
                raise _TooLargeError
            rest, conditions = thread
            if not rest or isinstance(rest[0], Characters):
                ready.add(thread)
            elif isinstance(look := rest[0], Look) and not look.is_behind:
                own = self._unfolded([((look.item, ANYTHING), _NO_CONDITIONS)], met)
                if (added := _undecided([(look.is_negated, own)])) is not None:
                    pending.append((rest[1:], conditions | added))
            else:
                pending += [(head + rest[1:], conditions) for head in _openings(rest[0], met)]
        return _ANY_REST if ready >= _ANY_REST else frozenset(ready)


def _openings(node: Regex | tuple[Repetition, int], met: set[Look]) -> list[_Rest]:
    match node:
        case Concatenation(items):
            return [items]
        case Alternation(options):
            return [(option,) for option in options]
        case Repetition():
            return [((node, 0),)]
        case (Repetition(item, least, most) as repetition, int(done)):
            counted = min(done + 1, least) if most is None else done + 1
            return [*[()] * (done >= least), *[(item, (repetition, counted))] * (done != most)]
    return [()] * (node in met)


def _undecided(conditions: Iterable[_Condition]) -> frozenset[_Condition] | None:
    """The conditions that later text will decide, or None if one has failed."""
    kept = []
    for is_negated, threads in conditions:
        if threads and threads != _ANY_REST:
            kept.append((is_negated, threads))
        elif bool(threads) == is_negated:
            return None
    return frozenset(kept)


def _moved(threads: _Threads, code: int) -> list[_Thread]:
    return [
        (rest[1:], frozenset((sign, frozenset(_moved(own, code))) for sign, own in conditions))
        for rest, conditions in threads
        if rest and isinstance(rest[0], Characters) and holds(rest[0].ranges, code)
    ]


def _accepts(threads: _Threads) -> bool:
    return any(
        not rest and all(_accepts(own) != is_negated for is_negated, own in conditions)
        for rest, conditions in threads
    )


def _uncounted(threads: _Threads) -> Hashable:
    def erased(node: Regex | tuple[Repetition, int]) -> Hashable:
        is_long = isinstance(node, tuple) and (node[0].most or node[0].least) > _LONG_COUNT
        return node[0] if isinstance(node, tuple) and is_long else node

    return frozenset(
        (tuple(map(erased, rest)), frozenset((sign, _uncounted(own)) for sign, own in conditions))
        for rest, conditions in threads
    )


def _partition(classes: set[Ranges]) -> list[Ranges]:
    """Splits the characters into the sets that every class treats alike."""
    edges = {edge for each in (EVERYTHING, *classes) for a, b in each for edge in (a, b + 1)}
    alike: defaultdict[tuple[bool, ...], list[tuple[int, int]]] = defaultdict(list)
    for low, end in pairwise(sorted(edges)):
        if holds(EVERYTHING, low):
            alike[tuple(holds(each, low) for each in classes)].append((low, end - 1))
    return [union(ranges) for ranges in alike.values()]
