"""Checks a JSON value as it is written, where its grammar allows more than its schema."""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from backends.base import Grammar
from gateway.constraints.ebnf import Loose
from gateway.constraints.faults import Finding, first_fault
from gateway.constraints.scanner import CHARACTER, Part, Scanner

_MAX_LENGTH = re.compile(r'"maxLength": (\d+)')

InSandbox = Callable[..., Awaitable[Any]]


@dataclass(frozen=True)
class Checks:
    """What a loose grammar leaves to be checked."""

    schema: Any
    loose: Loose
    lead: int = 0
    """How many bytes the grammar spells before the value."""
    others: Sequence[str] = ()
    """Texts that it allows in place of the value."""

    def grammar(self, ebnf: str) -> Grammar:
        """One that brings these checks along, if there are any."""
        return GuardedGrammar(ebnf, self) if self.loose else Grammar(ebnf)


@dataclass(frozen=True)
class GuardedGrammar(Grammar):
    checks: Checks = field(compare=False)


@dataclass(frozen=True)
class Fault:
    """Text that must be taken back. Some of it between `start` and `end` has to differ."""

    start: int
    end: int
    message: str
    closing: tuple[int, bytes] | None = None
    """A place, and the closer that ends the string or the container there."""
    container: int | None = None
    """For a key or an item that came twice, where its container starts."""
    repeats: Sequence[bytes] = ()
    """The other texts from `start` on that would be repeats too."""


class Guard:
    """Reads one reply."""

    def __init__(self, checks: Checks, in_sandbox: InSandbox) -> None:
        self._checks, self._in_sandbox = checks, in_sandbox
        self._loose = checks.loose
        self._scanner = Scanner(checks.lead)
        self._checked = 0
        self.settled = 0
        """How many of the bytes that have passed can no longer be part of a fault."""
        self._others = [each.encode() for each in checks.others]
        has_long_strings = checks.loose & (Loose.LENGTHS | Loose.SCALARS)
        limits = _MAX_LENGTH.findall(json.dumps(checks.schema)) if has_long_strings else []
        self._limits = set(map(int, limits))

    def rewind(self, length: int) -> None:
        """After a fault, the text goes on from its first `length` bytes."""
        self._scanner, self._checked = Scanner(self._checks.lead), length

    async def read(self, text: bytes, *, is_last: bool) -> Fault | None:
        """Takes all of the text so far, and returns the first fault in what is new."""
        if any(other.startswith(text) for other in self._others):
            return None
        suspects: list[Part] = []
        fault = None
        for part in self._scanner.scan(text, is_last=is_last):
            if part.is_key and part.is_repeat:
                fault = _repeat(text, part, "a key came twice")
                break
            if part.end >= self._checked and self._is_suspect(text, part):
                suspects.append(part)
        if suspects:
            asked = self._checks.schema, text, self._checks.lead
            plain = [replace(part, parent=None) for part in suspects]
            finding, has_doubts = await self._in_sandbox(first_fault, *asked, plain)
            if has_doubts:
                self._loose |= Loose.CONTAINERS
            if finding:
                fault = _fault(text, suspects[finding.index], finding)
        if fault is None:
            self.settled = max(self.settled, self._first_open())
        return fault and replace(fault, start=max(fault.start, self.settled))

    def _first_open(self) -> int:
        """Where the first part starts that is unfinished and may turn out to be a fault."""
        scanner, loose = self._scanner, self._loose
        starts = [scanner.position]
        if Loose.CONTAINERS in loose:
            starts += (each.start for each in scanner.containers)
        if Loose.ITEMS in loose:
            starts += (each.member_start for each in scanner.containers if each.closer == b"]")
        if scanner.is_at_key:
            starts.append(scanner.containers[-1].member_start)
        if Loose.SCALARS in loose and scanner.scalar_start is not None:
            starts.append(scanner.scalar_start)
        return min(starts)

    def _is_suspect(self, text: bytes, part: Part) -> bool:
        loose = self._loose
        if part.lengths is not None:
            return not part.is_key and any(limit in part.lengths for limit in self._limits)
        if Loose.CONTAINERS in loose or (part.is_repeat and Loose.ITEMS in loose):
            return True
        if not part.ending:  # The whole value, which settles any doubt.
            return loose != Loose.KEYS
        if part.is_key and self._limits and b"\\" in text[part.start : part.end]:
            return True
        return Loose.SCALARS in loose and text[part.start] not in b"[{"


def _fault(text: bytes, part: Part, finding: Finding) -> Fault:
    if finding.longest is not None:
        characters = CHARACTER.finditer(text, part.start + 1, part.end)
        ends = [part.start + 1, *(each.end() for each in characters)]
        return Fault(part.start, part.end, finding.message, (ends[finding.longest], b'"'))
    if part.is_repeat:
        return _repeat(text, part, finding.message)
    return Fault(part.member_start if part.is_key else part.start, part.end, finding.message)


def _repeat(text: bytes, part: Part, message: str) -> Fault:
    assert part.parent is not None
    start, parent = part.member_start, part.parent
    # A number may go on, so only a member with a closer of its own is a repeat for certain.
    closed = (each for each in parent.seen.values() if not each[-1:].isdigit())
    repeats = [text[start : part.start] + each for each in closed]
    return Fault(start, part.end, message, (start, parent.closer), parent.start, repeats)
