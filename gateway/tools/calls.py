"""The check of a call's arguments once they are written. It runs in the sandbox."""

import json
from typing import Any

from gateway.constraints.validation import validator, violation
from gateway.tools.formats import CallFormat
from schemas.errors import BackendError
from schemas.tools import FunctionCall


def read_call(shape: CallFormat, name: str, schema: Any, text: str) -> FunctionCall:
    """The call whose arguments the model wrote as `text`. Raises if they break the schema."""
    written = shape.read_arguments(text)
    arguments = written if isinstance(written, str) else _as_json(written, schema)
    if fault := violation(schema, arguments):
        raise BackendError(f"The arguments for `{name}` break its schema: {fault}")
    return {"name": name, "arguments": arguments}


def _as_json(texts: dict[str, str], schema: Any) -> str:
    """A tagged parameter that reads as JSON is taken as such, unless the schema wants its text."""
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
