"""Reads the EBNF that xgrammar takes: its lexemes, and its rules as trees of symbols."""

import json
import re
from collections import deque
from collections.abc import Sequence, Set
from dataclasses import dataclass, field

LEXEME = re.compile(
    r"""(?P<verbatim>"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]) | (?P<comment>\#[^\r\n]*)
    | \{\s*(?P<least>\d+)\s*(?:(?P<comma>,)\s*(?P<most>-?\d+)?\s*)?\}
    | (?P<name>[A-Za-z_][\w.-]*)(?P<defines>\s*::=)? | (?P<space>\s+) | .""",
    re.VERBOSE,
)
CONTROLS = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
"""The character that each one-letter escape stands for."""
MAX_REPETITIONS = 2000
"""llama.cpp refuses this count, and any larger one."""

_CHARACTER = re.compile(r"\\x[0-9a-fA-F]+|\\u.{4}|\\U.{8}|\\.|.", re.DOTALL)
_SHORTHANDS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_MAX_NESTING = 50


class UnsupportedGrammarError(Exception):
    """The grammar is valid, but only an engine can follow it."""


@dataclass(frozen=True, slots=True)
class Literal:
    text: str
    """Not empty."""

    def without(self, firsts: Set[str]) -> "Literal | None":
        """Itself, unless it starts with one of those characters."""
        return None if self.text[0] in firsts else self

    def __str__(self) -> str:
        return json.dumps(self.text, ensure_ascii=False)


@dataclass(frozen=True, slots=True)
class Characters:
    """A character class."""

    source: str
    ranges: Sequence[tuple[str, str]] = field(compare=False)

    def has(self, character: str) -> bool:
        is_listed = any(low <= character <= high for low, high in self.ranges)
        return is_listed != self.source.startswith("[^")

    def without(self, firsts: Set[str]) -> "Characters | None":
        """The class less those characters, if any is left."""
        if not (removed := sorted(map(ord, filter(self.has, firsts)))):
            return self
        spans, negation = [(ord(low), ord(high)) for low, high in self.ranges], ""
        if self.source.startswith("[^"):
            spans, negation = [*spans, *((code, code) for code in removed)], "^"
        for code in () if negation else removed:
            below = [(low, min(high, code - 1)) for low, high in spans if low < code]
            spans = below + [(max(low, code + 1), high) for low, high in spans if high > code]
        listed = "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in spans)
        ranges = [(chr(low), chr(high)) for low, high in spans]
        return Characters(f"[{negation}{listed}]", ranges) if spans else None

    def __str__(self) -> str:
        return self.source


@dataclass(frozen=True, slots=True)
class Rule:
    """A reference to a rule. It is written with a prefix, which leaves the name `root` free."""

    name: str

    def __str__(self) -> str:
        return f"r_{self.name}"


@dataclass(frozen=True, slots=True, eq=False)
class Choice:
    alternatives: tuple["Symbols", ...]

    def body(self) -> str:
        return " | ".join(" ".join(map(str, each)) or '""' for each in self.alternatives)

    def __str__(self) -> str:
        return f"({self.body()})"


@dataclass(frozen=True, slots=True)
class Repeat:
    item: "Symbol"
    least: int
    most: int | None
    """At least 1, or None for no bound."""

    def expansions(self) -> tuple["Symbols", ...]:
        """The item and the repetitions after it, and nothing if that may be."""
        later = Repeat(self.item, max(0, self.least - 1), self.most and self.most - 1)
        once = (self.item,) if self.most == 1 else (self.item, later)
        return (once,) if self.least else (once, ())

    def __str__(self) -> str:
        bounds = self.least, self.most
        marks = (mark for mark, meaning in _SHORTHANDS.items() if meaning == bounds)
        return str(self.item) + next(marks, f"{{{self.least},{self.most or ''}}}")


Symbol = Literal | Characters | Rule | Choice | Repeat
Symbols = tuple[Symbol, ...]
_Lexemes = deque[re.Match[str]]
_NOTHING = Choice(((),))


def parse_rules(ebnf: str) -> dict[str, Choice]:
    """The rules, by name, of a grammar that xgrammar has accepted."""
    lexemes = deque(
        each for each in LEXEME.finditer(ebnf) if not (each["space"] or each["comment"])
    )
    rules = {}
    while lexemes:
        if not (head := lexemes.popleft())["defines"]:
            raise UnsupportedGrammarError(f"unexpected {head[0]}")
        rules[head["name"]] = _choice(lexemes, 0)
    return rules


def _choice(lexemes: _Lexemes, depth: int) -> Choice:
    if depth > _MAX_NESTING:
        raise UnsupportedGrammarError("too deeply nested")
    alternatives: list[list[Symbol]] = [[]]
    while lexemes and not lexemes[0]["defines"] and lexemes[0][0] != ")":
        lexeme, symbols = lexemes.popleft(), alternatives[-1]
        if lexeme[0] == "|":
            alternatives.append([])
        elif symbols and (lexeme["least"] or lexeme[0] in _SHORTHANDS):
            symbols[-1] = _repeat(symbols[-1], lexeme)
        elif lexeme[0] == "(":
            symbols.append(_choice(lexemes, depth + 1))
            lexemes.popleft()
        else:
            symbols.append(_atom(lexeme))
    return Choice(tuple(map(tuple, alternatives)))


def _repeat(item: Symbol, lexeme: re.Match[str]) -> Symbol:
    if lexeme[0] in _SHORTHANDS:
        return Repeat(item, *_SHORTHANDS[lexeme[0]])
    least = int(lexeme["least"])
    most = int(lexeme["most"] or -1) if lexeme["comma"] else least
    # llama.cpp gets no such bound. Counted down, it would become one that was never tried on it.
    if most >= MAX_REPETITIONS and not isinstance(item, Characters):
        raise UnsupportedGrammarError("too many repetitions")
    return Repeat(item, least, most if most > 0 else None) if most else _NOTHING


def _atom(lexeme: re.Match[str]) -> Symbol:
    if lexeme["name"]:
        return Rule(lexeme["name"])
    if not (source := lexeme["verbatim"]):  # Such as the start of a lookahead.
        raise UnsupportedGrammarError(f"unexpected {lexeme[0]}")
    if source.startswith("["):
        ranges = _ranges(source[1:-1].removeprefix("^"))
        match ranges:  # A pattern's plain text is written as classes of one character each.
            case [(low, high)] if low == high and low.isprintable() and source[1] != "^":
                return Literal(low)
        return Characters(source, ranges)
    text = "".join(map(_unescape, _CHARACTER.findall(source[1:-1])))
    if re.search("[\0\ud800-\udfff]", text):  # Engines differ on what these spell.
        raise UnsupportedGrammarError("a NUL or a surrogate in a literal")
    return Literal(text) if text else _NOTHING


def _ranges(listed: str) -> list[tuple[str, str]]:
    written = deque(_CHARACTER.findall(listed))
    ranges: list[tuple[str, str]] = []
    while written:
        low = high = written.popleft()
        if len(written) > 1 and written[0] == "-":
            written.popleft()
            high = written.popleft()
        # A bare dash is surely itself only when it is alone at one end of the class.
        if "-" in (low, high) and (low != high or (ranges and written)):
            raise UnsupportedGrammarError("an ambiguous dash")
        ranges.append((_unescape(low), _unescape(high)))
    return ranges


def _unescape(written: str) -> str:
    if len(written) == 1:
        return written
    kind, digits = written[1], written[2:]
    if digits and (kind != "x" or len(digits) == 2) and int(digits, 16) <= 0x10FFFF:
        return chr(int(digits, 16))
    if kind.isalnum() and kind not in CONTROLS:  # Such as `\d`, or `\x` with more digits.
        raise UnsupportedGrammarError(f"the escape {written}")
    return CONTROLS.get(kind, kind)
