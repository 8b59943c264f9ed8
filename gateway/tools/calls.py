"""The grammar of a turn's calls, and the check of what was written. Both run in the sandbox."""

import json
from collections.abc import Mapping
from typing import Any

from gateway.constraints.ebnf import Rules, UnenforceableError, literal
from gateway.constraints.json_grammar import schema_rule
from gateway.constraints.validation import validator, violation
from gateway.tools.formats import NATIVE_FORMATS, CallFormat, WrittenCall
from schemas.errors import BackendError
from schemas.tools import FunctionCall

# Bounded, because a weak model may repeat a call for as long as it is allowed to.
MAX_CALLS = 16


def calls_ebnf(source: tuple[int, Mapping[str, Any], bool]) -> str:
    """Takes the format's place in `NATIVE_FORMATS`, the schemas, and whether to allow several."""
    place, parameters, is_parallel = source
    shape, rules = NATIVE_FORMATS[place], Rules()
    options = []
    for name, schema in parameters.items():
        try:
            validator(schema)
            arguments = schema_rule(rules, schema, shape.layout, only_objects=True)
        except UnenforceableError as error:
            raise UnenforceableError(f"in the parameters of `{name}`, {error}") from error
        options.append(f"{literal(shape.opening(name))} {arguments} {literal(shape.end)}")
    call = rules.add(*options)
    if not is_parallel or shape.separator is None:
        return rules.text(call)
    another = rules.add(f"{literal(shape.separator)} {call}")
    return rules.text(f"{call} {another}{{0,{MAX_CALLS - 1}}}")


def read_calls(shape: CallFormat, parameters: Mapping[str, Any], text: str) -> list[FunctionCall]:
    calls: list[FunctionCall] = []
    for call in shape.read(text):
        schema = parameters[call.name]
        arguments = _as_json(call, schema)
        if fault := violation(schema, arguments):
            raise BackendError(f"The arguments for `{call.name}` break its schema: {fault}")
        calls.append({"name": call.name, "arguments": arguments})
    return calls


def _as_json(call: WrittenCall, schema: Any) -> str:
    """A tagged parameter that reads as JSON is taken as such, unless the schema wants its text."""
    if isinstance(texts := call.arguments, str):
        return texts
    typed = {}
    for name, text in texts.items():
        try:
            value = json.loads(text.lower() if text in ("True", "False") else text)
            json.dumps(value, allow_nan=False)
        except ValueError, RecursionError:
            continue
        if not isinstance(value, str):
            typed[name] = value
    check = validator(schema)
    while typed and (errors := list(check.iter_errors(texts | typed))):
        blamed = {str(step) for error in errors for step in error.instance_path[:1]} & typed.keys()
        # An error about the whole object blames nobody, so each suspect is tried alone.
        cures = (name for name in typed if check.is_valid(texts | typed | {name: texts[name]}))
        for name in blamed or {next(cures, next(iter(typed)))}:
            del typed[name]
    return json.dumps(texts | typed, ensure_ascii=False)
