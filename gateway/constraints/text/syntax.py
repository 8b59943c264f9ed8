"""Translates between the dialects of regular expressions.

Schemas come from JavaScript, Python, Go and Rust. Python's parser and the validator each read only
some of what those write, so each gets the pattern in its own terms.
"""

import re
from collections.abc import Callable

from gateway.constraints.grammar.ebnf import character_class
from gateway.constraints.grammar.rules import UnenforceableError
from gateway.constraints.text.unicode import matching

_ESCAPE = (
    r"\\(?:[pPux]\{[^}]*\}|[pPc][A-Za-z]|k<\w+>|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|[\s\S])"
)
_PART = re.compile(
    rf"""(?P<escape>{_ESCAPE}) | \[\^\](?![^\[]*\]) | (?P<set>\[\^?\]?(?:\\[\s\S]|[^\]\\])*\])
    | \(\?<(?=\w) | \(\?P=(?P<name>\w+)\) | \{{,(?P<most>\d+)\}} | \{{\d+,?\d*\}} | [{{}}]""",
    re.VERBOSE,
)
_SHORTHAND = r"\\[dDsSwW]|\\[pP]\{[^}]*\}"
# Beside a class escape, as in `[\w-.]`, a hyphen stands for itself.
_LONE_HYPHEN = re.compile(rf"({_SHORTHAND})-|-(?={_SHORTHAND})|(\\[\s\S])")
_POSIX_CLASS = re.compile(r"\[:[a-z]+:\]")


def uses_properties(source: str) -> bool:
    return any(escape[1] in "pP" for escape in re.findall(_ESCAPE, source))


def for_python(source: str) -> str:
    def in_set(found: re.Match[str]) -> str:
        escape = _python_escape(found[0])
        return escape[1:-1] if escape[0] == "[" else escape

    def translate(part: re.Match[str]) -> str:
        if part["set"]:
            if _POSIX_CLASS.search(part[0], 1):
                raise UnenforceableError("it has a POSIX class; write its characters out")
            return re.sub(_ESCAPE, in_set, part[0])
        if part["escape"]:
            return _python_escape(part[0])
        return {"[^]": r"[\s\S]", "(?<": "(?P<"}.get(part[0], part[0])

    return _translated(source, translate)


def for_validator(source: str) -> str:
    def translate(part: re.Match[str]) -> str:
        if part["name"]:
            return rf"\k<{part['name']}>"
        if part["most"]:
            return f"{{0,{part['most']}}}"
        spellings = {r"\Z": r"\z", r"\<": "<", r"\>": ">", "{": r"\{", "}": r"\}"}
        return spellings.get(part[0], part[0])

    return _translated(source, translate)


def _translated(source: str, translate: Callable[[re.Match[str]], str]) -> str:
    def with_plain_hyphens(part: re.Match[str]) -> str:
        if not part["set"]:
            return part[0]
        return _LONE_HYPHEN.sub(lambda found: found[2] or rf"{found[1] or ''}\-", part[0])

    return _PART.sub(translate, _PART.sub(with_plain_hyphens, source))


def _python_escape(escape: str) -> str:
    kind, argument = escape[1], escape[2:]
    if not argument:
        return r"\Z" if kind == "z" else escape
    if kind in "pP":
        return character_class(matching(escape))
    if kind == "k":
        return f"(?P={argument[1:-1]})"
    try:
        if kind == "c":
            code = ord(argument) % 32
        elif argument[0] == "{":
            code = int(argument[1:-1], 16)
        else:
            code = ord(bytes.fromhex(argument.replace(r"\u", "")).decode("utf-16-be"))
    except ValueError:
        return escape  # The parser says what is wrong with it.
    return rf"\U{code:08x}"
