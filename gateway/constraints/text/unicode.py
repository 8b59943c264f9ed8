"""Unicode's properties and letter cases, as sets of characters.

They are read out of the validator. Tables from any other library could be of another version of
Unicode, and a grammar would then allow a character that the validator refuses.
"""

from functools import cache, lru_cache

import jsonschema_rs

from gateway.constraints.ebnf import Ranges, UnenforceableError
from gateway.constraints.text.characters import (
    EVERYTHING,
    characters_of,
    intersection,
    union,
)


@lru_cache(maxsize=256)
def with_property(name: str) -> Ranges:
    r"""The characters that `\p{name}` matches."""
    try:
        return _members(rf"\p{{{name}}}", _every_character())
    except jsonschema_rs.ValidationError as error:
        raise UnenforceableError(f"Unicode has no property `{name[:64]}`") from error


@lru_cache(maxsize=1024)
def in_any_case(ranges: Ranges) -> Ranges:
    """The characters, and those that differ from one of them only by case."""
    if not (cased := intersection(ranges, with_property("Cased"))):
        return ranges
    spans = "".join(rf"\u{{{low:x}}}-\u{{{high:x}}}" for low, high in cased)
    return union([*ranges, *_members(spans, _cased_characters(), "(?i)")])


@cache
def _every_character() -> list[str]:
    return [characters_of((span,)) for span in EVERYTHING]


@cache
def _cased_characters() -> list[str]:
    return [characters_of((span,)) for span in with_property("Cased")]


def _members(members: str, spans: list[str], flags: str = "") -> Ranges:
    """The characters of the spans that are in a class. A span that is mixed is halved."""
    has_member, has_other = (
        jsonschema_rs.Draft202012Validator({"pattern": f"{flags}[{sign}{members}]"}).is_valid
        for sign in ("", "^")
    )
    found, pending = [], list(spans)
    while pending:
        if not has_member(span := pending.pop()):
            continue
        if has_other(span):
            pending += span[: len(span) // 2], span[len(span) // 2 :]
        else:
            found.append((ord(span[0]), ord(span[-1])))
    return union(found)
