"""Translates between the dialects of regular expressions.

Schemas come from JavaScript, Python, Go and Rust. The validator and Python's parser each read only
some of what those write, so each gets a pattern in its own terms.
"""

import re

from gateway.constraints.ebnf import character_class
from gateway.constraints.text.characters import EVERYTHING, without
from gateway.constraints.text.unicode import with_property

_ESCAPE = (
    r"\\(?:[pPux]\{[^{}]*\}|[pPc][A-Za-z]|k<\w+>|U[0-9a-fA-F]{8}"
    r"|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|[\s\S])"
)
_POSIX_CLASSES = {
    "[:alnum:]": "0-9A-Za-z",
    "[:alpha:]": "A-Za-z",
    "[:ascii:]": r"\x00-\x7f",
    "[:blank:]": r"\t ",
    "[:cntrl:]": r"\x00-\x1f\x7f",
    "[:digit:]": "0-9",
    "[:graph:]": "!-~",
    "[:lower:]": "a-z",
    "[:print:]": " -~",
    "[:punct:]": r"!-/:-@\[-`{-~",
    "[:space:]": r"\t-\r ",
    "[:upper:]": "A-Z",
    "[:word:]": r"\w",
    "[:xdigit:]": "0-9A-Fa-f",
}
_POSIX = "|".join(map(re.escape, _POSIX_CLASSES))
_PART = re.compile(
    rf"""(?P<escape>{_ESCAPE}) | \[\^\]
    | (?P<opener>\[\^?) (?P<members>\]?+(?:{_POSIX}|\\[\s\S]|[^\]\\])*+) \]
    | \(\?P?<(?=\w) | \(\?P=(?P<name>\w+)\) | \{{,(?P<most>\d*)\}} | \{{\d+,?\d*\}}
    | \(\?(?P<on>[aimsux]*)(?:-(?P<off>[imsx]+))?[:)] | [(){{}}\].]""",
    re.VERBOSE,
)
_SHORTHAND = r"\\[dDsSwW]|\\[pP](?:\{[^{}]*\}|[A-Za-z])"
_MEMBER = re.compile(
    rf"(?P<shorthand>{_SHORTHAND})-(?!\Z) | -(?={_SHORTHAND}) | {_ESCAPE} | {_POSIX} | \]",
    re.VERBOSE,
)
_SYNTAX = r"^$\.*+?()[]{}|/-"
_FOR_VALIDATOR = {
    "{": r"\{",
    "}": r"\}",
    "]": r"\]",
    "(?P<": "(?<",
    "(?a)": "",
    r"\A": r"(?<![\s\S])",
    r"\Z": r"(?![\s\S])",
    r"\z": r"(?![\s\S])",
    # The validator's own word boundary knows all of Unicode's letters, though its `\w` is ASCII.
    r"\b": r"(?:(?<=\w)(?!\w)|(?<!\w)(?=\w))",
    r"\B": r"(?:(?<=\w)(?=\w)|(?<!\w)(?!\w))",
}
# Go and Java write `^(?i)`. Python wants the flags first.
_ANCHORED_FLAGS = re.compile(r"\A\^(\(\?[is]+\))")
_FOR_PYTHON = {"[^]": r"[\s\S]", "(?<": "(?P<"}


def for_validator(pattern: str) -> str:
    """The pattern in JavaScript's strict syntax. Translating it again changes nothing."""
    scopes: list[set[str]] = [set()]  # The flags of each open group.

    def translate(part: re.Match[str]) -> str:
        if part[0].startswith("(") and not part["name"]:
            flags = (scopes[-1] | set(part["on"] or "")) - set(part["off"] or "")
            if part[0].endswith(")"):
                scopes.pop()
            scopes.append(flags)
        elif part[0] == ")" and len(scopes) > 1:
            scopes.pop()
        # The validator reads the flag `s`, but its dot doesn't follow it.
        if part[0] == "." and "s" in scopes[-1]:
            return r"[\s\S]"
        if part[0] in _FOR_VALIDATOR:
            return _FOR_VALIDATOR[part[0]]
        if part["opener"]:
            members = _MEMBER.sub(_strict_member, part["members"])
            if "x" in scopes[-1]:
                members = members.replace(" ", r"\x20").replace("#", r"\x23")
            return f"{part['opener']}{members}]"
        if part["name"]:
            return rf"\k<{part['name']}>"
        if part["most"] is not None:
            return f"{{0,{part['most']}}}"
        return _strict_escape(part[0]) if part["escape"] else part[0]

    return _PART.sub(translate, pattern)


def _strict_member(member: re.Match[str]) -> str:
    # Beside a class escape, as in `[\w-.]`, a hyphen stands for itself.
    if member["shorthand"]:
        return rf"{_strict_escape(member['shorthand'])}\-"
    if member[0] in ("-", "]"):
        return rf"\{member[0]}"
    return _POSIX_CLASSES.get(member[0]) or _strict_escape(member[0])


def _strict_escape(escape: str) -> str:
    kind, argument = escape[1], escape[2:]
    if kind in "pP" and len(argument) == 1:
        return rf"\{kind}{{{argument}}}"
    if kind in "xU" and argument:
        return rf"\u{{{argument.strip('{}')}}}"
    if kind == "a":
        return r"\x07"
    is_needless = kind not in _SYNTAX and not (kind.isascii() and kind.isalnum())
    return rf"\u{{{ord(kind):x}}}" if is_needless else escape


def for_python(pattern: str) -> str:
    """What `for_validator` makes of the pattern, in the syntax of Python's `re`."""

    def translate(part: re.Match[str]) -> str:
        if part["opener"]:
            members = re.sub(_ESCAPE, lambda found: _python_escape(found[0], "{}"), part["members"])
            return f"{part['opener']}{members}]"
        if part["escape"]:
            return _python_escape(part[0], "[{}]")
        return _FOR_PYTHON.get(part[0], part[0])

    return _PART.sub(translate, _ANCHORED_FLAGS.sub(r"\1^", for_validator(pattern)))


def _python_escape(escape: str, brackets: str) -> str:
    kind, argument = escape[1], escape[2:]
    if not argument:
        return escape
    if kind in "pP":
        ranges = with_property(argument[1:-1])
        members = ranges if kind == "p" else without(EVERYTHING, ranges)
        return brackets.format(character_class(members)[1:-1])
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
