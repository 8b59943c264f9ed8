"""The grammars of a call's two stages: the function's name, and then its arguments."""

import time
from collections.abc import Iterable
from typing import Any

from gateway.constraints.ebnf import Loose, Rules, UnenforceableError, literal
from gateway.constraints.json_grammar import schema_rule
from gateway.constraints.layout import JSON
from gateway.constraints.validation import validator
from gateway.tools.formats import NATIVE_FORMATS, CallFormat


def names_ebnf(shape: CallFormat, names: Iterable[str]) -> str:
    """The grammar of the head of a call of any of the functions."""
    after_name = shape.head("").removeprefix(shape.before_name)
    options = " | ".join(map(literal, names))
    return f"root ::= {literal(shape.before_name)} name {literal(after_name)}\nname ::= {options}"


def arguments_ebnf(source: tuple[int, Any, str, str]) -> tuple[str, Loose]:
    """The grammar of a lead, one call's arguments and the call's end. It runs in the sandbox.

    Takes the format's place in `NATIVE_FORMATS`, the schema, the lead, and a separator that may
    follow the call. A guard reads only JSON, so a grammar of tagged parameters is never loose.
    """
    place, schema, lead, separator = source
    shape = NATIVE_FORMATS[place]
    rules = Rules(is_guarded=shape.layout == JSON)
    validator(schema)
    arguments = schema_rule(rules, schema, shape.layout, only_objects=True)
    call = f"{literal(lead)} {arguments} {literal(shape.end)}"
    return rules.text(f"{call} {literal(separator)}?" if separator else call), rules.loose


def schema_faults(place: int, schemas: Iterable[Any], seconds: float) -> list[str | None]:
    """For each schema, why it can't be enforced in that format, if so. It runs in the sandbox.

    The list ends early once `seconds` of CPU time are spent.
    """
    faults: list[str | None] = []
    deadline = time.process_time() + seconds
    for schema in schemas:
        try:
            arguments_ebnf((place, schema, "", ""))
        except UnenforceableError as error:
            faults.append(str(error))
        else:
            faults.append(None)
        if time.process_time() >= deadline:
            break
    return faults
