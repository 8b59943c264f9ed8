"""Unicode's properties and letter cases, as sets of characters."""

from functools import cache, lru_cache

import regex

from gateway.constraints.grammar.characters import (
    EVERYTHING,
    LAST_CODE,
    Ranges,
    holds,
    intersection,
    ranges_of,
    union,
)
from gateway.constraints.grammar.rules import UnenforceableError


@cache
def _all_characters() -> str:
    return "".join(map(chr, range(LAST_CODE + 1)))


@lru_cache(maxsize=256)
def matching(escape: str) -> Ranges:
    r"""The characters of an escape such as `\p{L}`."""
    try:
        runs = regex.finditer(f"{escape}+", _all_characters())
    except regex.error as error:
        raise UnenforceableError(f"Unicode has no property `{escape[:64]}`") from error
    return intersection(EVERYTHING, tuple((run.start(), run.end() - 1) for run in runs))


@cache
def _case_families() -> list[str]:
    families: dict[str, str] = {}
    for letter in regex.findall(r"\p{Cased}", _all_characters()):
        families[letter.casefold()] = families.get(letter.casefold(), "") + letter
    return [family for family in families.values() if len(family) > 1]


@lru_cache(maxsize=1024)
def in_any_case(ranges: Ranges) -> Ranges:
    met = (each for each in _case_families() if any(holds(ranges, ord(one)) for one in each))
    return union([*ranges, *ranges_of("".join(met))])
