"""Finds what is already wrong with a JSON value that is not finished. It runs in the sandbox."""

import json
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from jsonschema_rs import ValidationError, ValidationErrorKind

from gateway.constraints.scanner import Part, Path
from gateway.constraints.validation import describe, validator

# No further text can mend these.
_LASTING = {"type", "falseSchema", "additionalProperties", "propertyNames", "maxLength"}
# Nor these, once the array's last item is whole.
_OF_WHOLE_ITEMS = {"uniqueItems", "maxContains"}
# Whether these apply depends on the rest of the value.
_CONDITIONAL = {"then", "else", "unevaluatedProperties", "unevaluatedItems"}


@dataclass(frozen=True)
class Finding:
    index: int
    """Of the first part that leaves the value invalid however it goes on."""
    message: str
    longest: int | None
    """If that part is a string that is too long, how many characters it may have."""


def first_fault(schema: Any, text: bytes, lead: int, parts: Sequence[Part]) -> Finding | None:
    """The value starts at the offset `lead`. The parts are in the text's order."""
    check = validator(schema)

    def causes(part: Part) -> list[ValidationError]:
        value = json.loads(text[lead : part.end] + part.ending)
        errors = check.iter_errors(value)
        if not part.ending:
            return _certain(errors := list(errors), part) or errors
        if part.is_key:  # Its value is only a stand-in.
            key = json.loads(text[part.start : part.end])
            return _certain(errors, part, unwritten=(*part.path, key))
        return _certain(errors, part)

    if not causes(parts[-1]):
        return None
    index = bisect_left(parts, True, hi=len(parts) - 1, key=lambda part: bool(causes(part)))
    errors = causes(parts[index])
    limits = [
        error.kind.limit
        for error in errors
        if isinstance(error.kind, ValidationErrorKind.MaxLength)
        and tuple(error.instance_path) == parts[index].path
    ]
    return Finding(index, describe(errors[0]), max(limits, default=None))


def _certain(
    errors: Iterable[ValidationError], part: Part, unwritten: Path | None = None
) -> list[ValidationError]:
    """Those errors that will stay. A union's are given as the errors of its members."""
    certain: list[ValidationError] = []
    for error in errors:
        path, kind = tuple(error.instance_path), error.kind
        if path == unwritten or _is_conditional(error):
            continue
        is_whole = part.lengths is None and not part.is_key
        is_open = path == part.path[: len(path)] and not (is_whole and path == part.path)
        if isinstance(kind, ValidationErrorKind.AnyOf | ValidationErrorKind.OneOfNotValid):
            members = [_certain(each, part, unwritten) for each in kind.context]
            if all(members):
                certain += (each for member in members for each in member)
            elif not is_open:
                certain.append(error)
        elif (
            not is_open
            or kind.name in _LASTING
            or (kind.name in _OF_WHOLE_ITEMS and is_whole and path == part.path[:-1])
        ):
            certain.append(error)
    return certain


def _is_conditional(error: ValidationError) -> bool:
    steps = pairwise(["", *error.evaluation_path])
    return any(step in _CONDITIONAL and before != "properties" for before, step in steps)
