"""One deterministic automaton for the texts that match some expressions and miss others.

A state is a set of threads, each of them a way that the match could go on. A lookahead is a set of
threads too, which the thread that met it carries along until it is decided. A lookbehind runs
beside the match from the start of the text.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from gateway.constraints.ebnf import Ranges
from gateway.constraints.text.automaton import MAX_STATES, Automaton, Node
from gateway.constraints.text.characters import holds, union
from gateway.constraints.text.regex import (
    ANY_CHARACTER,
    ANYTHING,
    Alternation,
    Characters,
    Concatenation,
    Lookaround,
    Regex,
    Repetition,
    nodes,
)

type _Rest = tuple[Regex | tuple[Repetition, int], ...]
"""What is still to be matched. A repetition comes with the number of rounds that it has made."""
type _Condition = tuple[bool, _Threads]
"""An undecided lookahead: whether it is negated, and its progress."""
type _Thread = tuple[_Rest, frozenset[_Condition]]
type _Threads = frozenset[_Thread]
type _Progress = tuple[_Threads, ...]
"""The threads of each lookbehind, and last those of the match."""

# Nested counts can give each state a huge number of threads.
_MAX_THREADS = 150_000
_NO_CONDITIONS: frozenset[_Condition] = frozenset()
_ANY_REST: _Threads = frozenset(
    {((), _NO_CONDITIONS), ((ANY_CHARACTER, (ANYTHING, 0)), _NO_CONDITIONS)}
)
_END = Lookaround(ANY_CHARACTER, is_behind=False, is_negated=True)


class _TooIntricateError(Exception):
    pass


def determinise(matching: Sequence[Regex], missing: Sequence[Regex]) -> Automaton | None:
    """The minimal automaton, or None if it is too large. No expression may hold a `Subset`."""
    demands = [
        Lookaround(Concatenation((regex, _END)), is_behind=False, is_negated=is_negated)
        for regexes, is_negated in ((matching[1:], False), (missing, True))
        for regex in regexes
    ]
    try:
        return _Explorer(Concatenation((*demands, matching[0]))).explore().minimal()
    except _TooIntricateError:
        return None


class _Explorer:
    def __init__(self, regex: Regex) -> None:
        parts = dict.fromkeys([ANY_CHARACTER, *nodes(regex)])
        self._regex = regex
        self._behind = [part for part in parts if isinstance(part, Lookaround) and part.is_behind]
        inside = (part for look in self._behind for part in nodes(look.item))
        if any(isinstance(part, Lookaround) and not part.is_behind for part in inside):
            raise _TooIntricateError
        classes = [part for part in parts if isinstance(part, Characters)]
        distinct = {each.ranges for each in classes}
        self._alphabet = _partition(distinct)
        masks = {
            ranges: sum(holds(ranges, each[0][0]) << bit for bit, each in enumerate(self._alphabet))
            for ranges in distinct
        }
        self._letters: dict[object, int] = {each: masks[each.ranges] for each in classes}
        self._work = 0

    def explore(self) -> Automaton:
        starts: list[_Rest] = [*((ANYTHING, look.item) for look in self._behind), (self._regex,)]
        queue = [self._settled([[(rest, _NO_CONDITIONS)] for rest in starts])]
        numbers, found = {queue[0]: 0}, []
        for progress in queue:
            moves: defaultdict[int, int] = defaultdict(int)
            for letters in self._alike(progress):
                moved = [self._moved(threads, letters) for threads in progress]
                if moved[-1] and (following := self._settled(moved))[-1]:
                    if following not in numbers:
                        numbers[following] = len(queue)
                        queue.append(following)
                    moves[numbers[following]] |= letters
            if len(queue) > MAX_STATES:
                raise _TooIntricateError
            found.append(Node(_accepts(progress[-1]), moves))
        return Automaton(self._alphabet, found)

    def _alike(self, progress: _Progress) -> list[int]:
        """Splits the alphabet into the sets of letters that every thread treats alike."""
        sets = [self._letters[ANY_CHARACTER]]
        for mask in {self._letters[head] for threads in progress for head in _heads(threads)}:
            sets = [part for each in sets for part in (each & mask, each & ~mask) if part]
        return sorted(sets)

    def _moved(self, threads: _Threads, letters: int) -> list[_Thread]:
        self._work += len(threads)
        return [
            (rest[1:], frozenset((sign, frozenset(self._moved(own, letters))) for sign, own in due))
            for rest, due in threads
            if rest and self._letters[rest[0]] & letters
        ]

    def _settled(self, moved: list[list[_Thread]]) -> _Progress:
        met: set[Lookaround] = set()
        progress = []
        for look, threads in zip(self._behind, moved, strict=False):  # Inner ones come first.
            progress.append(self._unfolded(threads, met))
            if _accepts(progress[-1]) != look.is_negated:
                met.add(look)
        return *progress, self._unfolded(moved[-1], met)

    def _unfolded(self, threads: Iterable[_Thread], met: set[Lookaround]) -> _Threads:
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
                raise _TooIntricateError
            rest, conditions = thread
            if not rest or isinstance(rest[0], Characters):
                ready.add(thread)
            elif isinstance(look := rest[0], Lookaround) and not look.is_behind:
                own = self._unfolded([((look.item, ANYTHING), _NO_CONDITIONS)], met)
                if (added := _undecided([(look.is_negated, own)])) is not None:
                    pending.append((rest[1:], conditions | added))
            else:
                pending += [(head + rest[1:], conditions) for head in _openings(rest[0], met)]
        return _ANY_REST if ready >= _ANY_REST else frozenset(ready)


def _openings(part: Regex | tuple[Repetition, int], met: set[Lookaround]) -> list[_Rest]:
    """What may stand in for the part. `met` has the lookbehinds that hold here."""
    match part:
        case Concatenation(items):
            return [items]
        case Alternation(options):
            return [(option,) for option in options]
        case Repetition():
            return [((part, 0),)]
        case (Repetition(item, least, most) as repetition, int(done)):
            counted = min(done + 1, least) if most is None else done + 1
            again: list[_Rest] = [] if done == most else [(item, (repetition, counted))]
            return [(), *again] if done >= least else again
    return [()] if part in met else []


def _undecided(conditions: Iterable[_Condition]) -> frozenset[_Condition] | None:
    """The conditions that later text will decide, or None if one has failed."""
    kept = []
    for is_negated, threads in conditions:
        if threads and threads != _ANY_REST:
            kept.append((is_negated, threads))
        elif bool(threads) == is_negated:
            return None
    return frozenset(kept)


def _heads(threads: _Threads) -> Iterator[object]:
    """The classes that the threads and their conditions are waiting for."""
    for rest, conditions in threads:
        yield from rest[:1]
        for _, own in conditions:
            yield from _heads(own)


def _accepts(threads: _Threads) -> bool:
    return any(
        not rest and all(_accepts(own) != is_negated for is_negated, own in conditions)
        for rest, conditions in threads
    )


def _partition(classes: set[Ranges]) -> list[Ranges]:
    """Splits the characters into the sets that every class treats alike."""
    edges = {edge for ranges in classes for low, high in ranges for edge in (low, high + 1)}
    alike: defaultdict[tuple[bool, ...], list[tuple[int, int]]] = defaultdict(list)
    for low, end in pairwise(sorted(edges)):
        alike[tuple(holds(ranges, low) for ranges in classes)].append((low, end - 1))
    return [union(spans) for spans in alike.values()]
