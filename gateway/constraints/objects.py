"""Rules for objects.

A required key is never passed over, so a `reasoning` field that is listed first is written first.
An optional key that was passed over may still come later. Unlisted keys follow the required ones.
"""

from collections.abc import Collection, Mapping
from itertools import accumulate, combinations
from typing import TYPE_CHECKING

from gateway.constraints.cases import Case
from gateway.constraints.ebnf import Loose, literal, repeated
from gateway.constraints.layout import Layout
from gateway.constraints.members import listed_member, unlisted_member

if TYPE_CHECKING:
    from gateway.constraints.json_grammar import JsonGrammar

# To allow each key once takes a state for each set of keys that can be passed over.
_MOST_STATES = 48

_Passed = tuple[str, ...]


def object_rule(grammar: JsonGrammar, case: Case, layout: Layout) -> str | None:
    required = dict.fromkeys(name for names in case.values("required") for name in names)
    listed = dict.fromkeys(name for members in case.values("properties") for name in members)
    members = {name: listed_member(grammar, case, name, layout) for name in listed | required}
    if any(members[name] is None for name in required):
        return None
    possible = {name: member for name, member in members.items() if member}
    other = unlisted_member(grammar, case, list(members), is_empty=not possible, layout=layout)

    least, most = case.count_bounds("Properties")
    if most is not None and not other and most >= len(possible):
        most = None
    separator = "" if layout.parameter else f"{literal(', ')} "
    writer = _Writer(grammar, possible, required, other, separator, least, most)
    sets = accumulate((1 if name in required else 2 for name in possible), int.__mul__)
    is_small = all(states <= _MOST_STATES for states in accumulate(n for n in sets if n > 1))
    if (other or not is_small) and grammar.rules.loosen(Loose.KEYS):
        rule = writer.with_repeats()
    elif other and least > len(possible) + 1:  # Only the first unlisted key is sure to count.
        reason = "a grammar can't keep unlisted keys from repeating"
        raise case.having("minProperties")[0].refusal("minProperties", reason)
    else:
        rule = writer.each_once(remembers=is_small)
    if rule is None or layout.parameter:
        return rule
    return grammar.rules.add(f'"{{" {rule} "}}"')


class _Writer:
    """Both forms are built backwards, as tables of what may follow once `count` are written."""

    def __init__(
        self,
        grammar: JsonGrammar,
        members: dict[str, str],
        required: Collection[str],
        other: str | None,
        separator: str,
        least: int,
        most: int | None,
    ) -> None:
        self._any_of, self._members, self._required = grammar.any_of, members, required
        self._other, self._separator, self._least, self._most = other, separator, least, most
        self._counts = range(min(max(least, 1) if most is None else most, len(members)) + 1)

    def each_once(self, *, remembers: bool) -> str | None:
        """Unless it `remembers` them, keys that were passed over are lost."""
        optional = [name for name in self._members if name not in self._required and remembers]
        ending = [self._ending(self._other, count, most_needed=1) for count in self._counts]
        nothing: list[str | None] = [None] * len(ending)
        # `ahead` goes on with the next listed key or a later one, and `after` with any key.
        ahead = dict.fromkeys(_subsets(optional), nothing)
        after = self._with_passed(ahead, ending)
        for name, member in reversed(self._members.items()):
            own = (name,) if name in optional else ()
            optional = optional[: len(optional) - len(own)]
            if name in self._required:
                ending, ahead = nothing, dict.fromkeys(ahead, nothing)
            ahead = {
                passed: [
                    self._any_of([self._then(member, after[passed], count), later])
                    for count, later in enumerate(ahead[passed + own])
                ]
                for passed in _subsets(optional)
            }
            after = self._with_passed(ahead, ending)
        return after[()][0]

    def _with_passed(
        self, ahead: Mapping[_Passed, list[str | None]], ending: list[str | None]
    ) -> dict[_Passed, list[str | None]]:
        after: dict[_Passed, list[str | None]] = {}
        for passed, onward in ahead.items():
            late = [(self._members[name], after[_without(passed, name)]) for name in passed]
            after[passed] = [
                self._any_of([onward[n], ending[n], *(self._then(*each, n) for each in late)])
                for n in self._counts
            ]
        return after

    def with_repeats(self) -> str | None:
        """It lets a key that is not required come any number of times."""
        if not self._other and self._least > len(self._members):
            return None
        passed: list[str | None] = []
        stages = []
        for name, member in self._members.items():
            if name in self._required:
                passed = [self._any_of(passed)]
                stages.append((passed[0], member))
            else:
                passed.append(member)
        free = self._any_of([*passed, self._other])
        rest = [self._ending(free, count, most_needed=self._least) for count in self._counts]
        for free, member in reversed(stages):
            rest = [self._then(member, rest, count) for count in self._counts]
            for count in reversed(self._counts if free else ()):
                if count == self._counts[-1] and self._most is None:
                    loop = repeated(f"({self._separator}{free})", 0, None)
                    rest[count] = rest[count] and f"{loop} {rest[count]}"
                elif count < self._counts[-1]:
                    rest[count] = self._any_of([rest[count], self._then(str(free), rest, count)])
            rest = [self._any_of([each]) for each in rest]
        return rest[0]

    def _then(self, member: str, rest: list[str | None], count: int) -> str | None:
        """The member, and what may follow it. With no `most`, the last count stands for more."""
        if count + 1 == len(rest) and self._most is not None:
            return None
        then = rest[min(count + 1, len(rest) - 1)]
        return then and f"{self._separator if count else ''}{member} {then}"

    def _ending(self, free: str | None, count: int, most_needed: int) -> str | None:
        """The end, perhaps after some `free` members, of which it may count on `most_needed`."""
        needed, most = self._least - count, self._most
        options = ['""'] if needed <= 0 else []
        if free and needed <= most_needed and (most is None or max(count + 1, self._least) <= most):
            more = repeated(
                f"({self._separator}{free})", max(needed - 1, 0), most and most - count - 1
            )
            options.append(f"{self._separator if count else ''}{free} {more}")
        return self._any_of(options)


def _subsets(names: list[str]) -> list[_Passed]:
    """The smallest first."""
    return [each for size in range(len(names) + 1) for each in combinations(names, size)]


def _without(passed: _Passed, name: str) -> _Passed:
    return tuple(each for each in passed if each != name)
