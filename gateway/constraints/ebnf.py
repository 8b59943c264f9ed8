"""Writes EBNF, in the subset that xgrammar and llama.cpp both read."""

import json
import re
from collections.abc import Iterable
from enum import Flag, auto

Ranges = tuple[tuple[int, int], ...]
"""A set of characters: sorted, separate ranges of code points, with both ends included."""

_LITERAL_OR_NAME = re.compile(r'"(?:\\.|[^"\\])*"|\b(r\d+)\b')


class UnenforceableError(Exception):
    """No grammar that we can write would guarantee this."""


class Loose(Flag):
    """The ways in which a grammar allows more than its schema, which a guard then checks."""

    KEYS = auto()
    """An object's key may come twice."""
    ITEMS = auto()
    """An array's item may come twice."""
    LENGTHS = auto()
    """A string that holds an escape may be too long."""
    SCALARS = auto()
    """A string or a number may be invalid in any way."""
    CONTAINERS = auto()
    """So may an array or an object."""


def literal(text: str) -> str:
    # A JSON string is also an EBNF literal, so no text can escape its quotes.
    return json.dumps(text, ensure_ascii=False)


def character_class(ranges: Ranges, *, negated: bool = False) -> str:
    spans = (_escape(low) + (f"-{_escape(high)}" if high > low else "") for low, high in ranges)
    return f"[{'^' * negated}{''.join(spans)}]"


def _escape(code: int) -> str:
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def repeated(item: str, least: int, most: int | None) -> str:
    if most == 0:
        return '""'
    shorthand = {(1, 1): "", (0, 1): "?", (0, None): "*", (1, None): "+"}
    return item + shorthand.get((least, most), f"{{{least},{most or ''}}}")


class Rules:
    """Equal rules get one name, so equal names mean equal languages."""

    def __init__(self, *, is_guarded: bool = False) -> None:
        self.is_guarded = is_guarded
        self.loose = Loose(0)
        self._bodies: dict[str, str | None] = {}
        self._names: dict[str, str] = {}

    def loosen(self, way: Loose) -> bool:
        """Asks to write a rule that allows too much. That is granted if a guard reads the reply."""
        if self.is_guarded:
            self.loose |= way
        return self.is_guarded

    def add(self, *alternatives: str) -> str:
        body = " | ".join(dict.fromkeys(alternatives))
        if body in self._bodies:
            return body
        if body not in self._names:
            self._names[body] = self.reserve()
            self.define(self._names[body], [body])
        return self._names[body]

    def reserve(self) -> str:
        """A name for a rule that will refer to itself."""
        name = f"r{len(self._bodies)}"
        self._bodies[name] = None
        return name

    def define(self, name: str, alternatives: Iterable[str]) -> None:
        self._bodies[name] = " | ".join(alternatives)

    def text(self, root: str) -> str:
        """The grammar of `root`, with only the rules that it uses."""
        used = {"root": root}
        pending = [root]
        while pending:
            for name in _LITERAL_OR_NAME.findall(pending.pop()):
                if name and name not in used:
                    if (body := self._bodies[name]) is None:
                        raise UnenforceableError("a recursive `$ref` leads to no valid value")
                    used[name] = body
                    pending.append(body)
        return "\n".join(f"{name} ::= {body}" for name, body in used.items())
