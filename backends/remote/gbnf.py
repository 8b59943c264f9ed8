"""From the EBNF that xgrammar reads to llama.cpp's dialect of it."""

import re
from collections import defaultdict

from backends.ebnf import CONTROLS, LEXEME, MAX_REPETITIONS

_ESCAPE = re.compile(r"\\([^xuU])")


def to_gbnf(ebnf: str, opening: str = "") -> str:
    """There, a rule is one line, a name has no `_` or `.`, and few escapes are known."""
    names: defaultdict[str, str] = defaultdict(lambda: f"r{len(names)}")

    def translate(part: re.Match[str]) -> str:
        if part["verbatim"]:
            return _ESCAPE.sub(lambda one: f"\\u{ord(CONTROLS.get(one[1], one[1])):04x}", part[0])
        if part["name"]:
            return f"\n{names[part['name']]} ::=" if part["defines"] else names[part["name"]]
        # The gateway's own mask still checks a bound that is dropped.
        if part["most"] and not 0 <= int(part["most"]) < MAX_REPETITIONS:
            return f"{{{part['least']},}}"
        return " " if part["space"] or part["comment"] else part[0]

    return f"root ::= {opening} {names['root']}{LEXEME.sub(translate, ebnf)}\n"
