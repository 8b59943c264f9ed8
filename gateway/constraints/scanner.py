"""Follows the structure of JSON that arrives in pieces, and that a grammar keeps well formed."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

Path = tuple[str | int, ...]

# One whole character of a string, so that a surrogate pair or UTF-8 is never cut.
CHARACTER = re.compile(
    rb"[^\"\\\x80-\xff] | \\[^u] | \\u(?:[dD][89abAB]..\\u|(?![dD][89abAB]))...."
    rb"| [\x80-\xdf]. | [\xe0-\xef].. | [\xf0-\xff]...",
    re.VERBOSE | re.DOTALL,
)
_BARE = re.compile(rb"[^\s,\]}]+")


@dataclass
class Container:
    """An object or an array that is still open. Places are offsets into the text."""

    start: int
    closer: bytes
    step: str | int | None
    """The key or the index of the current member. None while a key is awaited."""
    member_start: int
    """Where that member begins, with its comma."""
    seen: dict[str, bytes] = field(default_factory=dict)
    """Its keys or its items so far: what each one means, and how it was spelled."""


@dataclass(frozen=True)
class Part:
    """A key, a value, or the start of a string, with what it takes to check the text up to it."""

    start: int
    end: int
    path: Path
    """For a key, that of its object."""
    ending: bytes
    """Makes JSON of the text up to `end`."""
    parent: Container | None
    member_start: int
    is_key: bool = False
    is_repeat: bool = False
    lengths: range | None = None
    """For a string that is still open, the lengths that it has just grown past."""


class Scanner:
    def __init__(self, start: int = 0) -> None:
        self.containers: list[Container] = []
        self.scalar_start: int | None = None
        """Of the string, key or number that is being written."""
        self.position = start
        self._length = 0
        self._has_ended = False

    def scan(self, text: bytes, *, is_last: bool = False) -> Iterator[Part]:
        """The parts that the text has gained since the last call, up to the value's end."""
        while self.position < len(text) and not self._has_ended:
            at, start = self.position, self.scalar_start
            if start is None:
                yield from self._structure(text, at)
            elif text[start : start + 1] == b'"':
                length = self._length
                while character := CHARACTER.match(text, self.position):
                    self.position, self._length = character.end(), self._length + 1
                yield self._part(start, b'"', lengths=range(length, self._length))
                if text[self.position : self.position + 1] != b'"':
                    return
                self.position += 1
                yield self._close(text, start)
            elif (bare := _BARE.match(text, start)) and (bare.end() < len(text) or is_last):
                self.position = bare.end()
                yield self._close(text, start)
            else:
                return

    @property
    def is_at_key(self) -> bool:
        return bool(self.containers) and self.containers[-1].step is None

    def _structure(self, text: bytes, at: int) -> Iterator[Part]:
        self.position += 1
        match text[at : at + 1]:
            case b"{":
                self.containers.append(Container(at, b"}", None, at + 1))
            case b"[":
                self.containers.append(Container(at, b"]", 0, at + 1))
            case b"}" | b"]":
                yield self._close(text, self.containers.pop().start)
            case b",":
                inner = self.containers[-1]
                inner.step = inner.step + 1 if isinstance(inner.step, int) else None
                inner.member_start = at
            case b'"':
                self.scalar_start, self._length = at, 0
            case other if other != b":" and not other.isspace():
                self.scalar_start = self.position = at

    def _close(self, text: bytes, start: int) -> Part:
        self.scalar_start, self._has_ended = None, not self.containers
        inner = self.containers[-1] if self.containers else None
        if inner is None or isinstance(inner.step, str):
            return self._part(start)
        spelled = text[start : self.position]
        meaning = meaning_of(spelled)
        part = self._part(start, is_repeat=meaning in inner.seen)
        inner.seen.setdefault(meaning, spelled)
        if part.is_key:
            inner.step = json.loads(spelled)
        return part

    def _part(
        self,
        start: int,
        quote: bytes = b"",
        *,
        is_repeat: bool = False,
        lengths: range | None = None,
    ) -> Part:
        parent = self.containers[-1] if self.containers else None
        closers = b"".join(each.closer for each in reversed(self.containers))
        return Part(
            start,
            self.position,
            tuple(each.step for each in self.containers if each.step is not None),
            quote + (b": null" if self.is_at_key else b"") + closers,
            parent,
            parent.member_start if parent else start,
            self.is_at_key,
            is_repeat,
            lengths,
        )


def meaning_of(spelled: str | bytes) -> str:
    """Equal for values that JSON Schema holds equal: 1 is 1.0, and the order of keys is nothing."""

    def number(digits: str) -> float | int:
        return int(value) if (value := float(digits)).is_integer() else value

    return json.dumps(json.loads(spelled, parse_float=number), sort_keys=True)
