"""Refuses grammars that would force text without end, which jumping forward would follow."""

import math
import re

import xgrammar

from schemas.errors import InvalidRequestError, first_line

MAX_FORCED_CHARACTERS = 100_000

# xgrammar prints one rule a line, as a choice of flat sequences of these.
_ELEMENT = re.compile(
    r"""(?P<text>"(?:\\.|[^"\\])*") | (?P<set>\[(?:\\.|[^\]\\])*\])(?P<star>\*)?
    | (?P<rule>[\w.-]+)(?:\{(?P<least>\d+),[^}]*\})? | (?P<mark>\||\(=)""",
    re.VERBOSE,
)
# A printed literal ends at its first NUL, so another character stands in for it.
_NUL = re.compile(r"\\(u0000|x00|U0{8}|0)|\0")
_MACRO = re.compile(r"[A-Z]\w*\(")

# A sequence: the characters that it spells itself, and how often it uses each rule.
_Sequence = tuple[int, list[tuple[str, int]]]


def check_grammar(ebnf: str) -> None:
    try:
        grammar = xgrammar.Grammar.from_ebnf(_NUL.sub(r"\\u0001", ebnf))
    except RuntimeError as error:
        cause = re.sub(r"^\[[\d:]+\] \S+ ", "", first_line(error))
        raise InvalidRequestError(f"The grammar is invalid: {cause[:300]}") from None
    for name, length in _shortest_texts(str(grammar)).items():
        if length > MAX_FORCED_CHARACTERS:
            raise InvalidRequestError(
                f"The constraint has a part (rule `{name}`) that can't end within "
                f"{MAX_FORCED_CHARACTERS} characters."
            )


def _shortest_texts(printed: str) -> dict[str, float]:
    lines = (line.partition(" ::= ") for line in printed.split("\n") if line)
    rules = {name: _sequences(body) for name, _, body in lines}
    shortest = dict.fromkeys(rules, math.inf)
    changed = True
    while changed:
        changed = False
        # Rules mostly use later ones, so going backwards settles most in one round.
        for name, sequences in reversed(rules.items()):
            length = min(
                own + sum(shortest[used] * count for used, count in uses if count)
                for own, uses in sequences
            )
            changed |= length < shortest[name]
            shortest[name] = length
    return shortest


def _sequences(body: str) -> list[_Sequence]:
    sequences: list[_Sequence] = [(0, [])]
    for element in _ELEMENT.finditer(body):
        own, uses = sequences[-1]
        if element["mark"] == "(=":
            break
        if element["mark"]:
            sequences.append((0, []))
        elif _MACRO.match(body, element.start()):
            raise InvalidRequestError(f"The grammar uses `{element['rule']}(`, which isn't EBNF.")
        elif element["rule"]:
            uses.append((element["rule"], int(element["least"] or 1)))
        elif element["text"]:
            characters = re.sub(r"\\(x..|u.{4}|U.{8}|.)", ".", element["text"][1:-1])
            sequences[-1] = own + len(characters), uses
        elif not element["star"]:
            sequences[-1] = own + 1, uses
    return sequences
