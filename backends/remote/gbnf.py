"""From the EBNF that xgrammar reads to llama.cpp's dialect of it."""

import re
from collections import defaultdict

# llama.cpp refuses a larger count. The gateway's own mask still checks a bound that is dropped.
_MAX_REPETITIONS = 2000
_PART = re.compile(
    r"""(?P<verbatim>"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]) | (?P<comment>\#[^\r\n]*)
    | \{\s*(?P<least>\d+)\s*,\s*(?P<most>-?\d+)\s*\} | \{[^}]*\}
    | (?P<name>[A-Za-z_][\w.-]*)(?P<defines>\s*::=)? | (?P<space>\s+)""",
    re.VERBOSE,
)
_ESCAPE = re.compile(r"\\([^xuU])")
_CONTROLS = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))


def to_gbnf(ebnf: str, opening: str = "") -> str:
    """There, a rule is one line, a name has no `_` or `.`, and few escapes are known."""
    names: defaultdict[str, str] = defaultdict(lambda: f"r{len(names)}")

    def translate(part: re.Match[str]) -> str:
        if part["verbatim"]:
            return _ESCAPE.sub(lambda one: f"\\u{ord(_CONTROLS.get(one[1], one[1])):04x}", part[0])
        if part["name"]:
            return f"\n{names[part['name']]} ::=" if part["defines"] else names[part["name"]]
        if part["most"] and not 0 <= int(part["most"]) < _MAX_REPETITIONS:
            return f"{{{part['least']},}}"
        return " " if part["space"] or part["comment"] else part[0]

    return f"root ::= {opening} {names['root']}{_PART.sub(translate, ebnf)}\n"
