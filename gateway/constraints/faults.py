"""Finds what is already wrong with a JSON value that is not finished. It runs in the sandbox."""

import json
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from jsonschema_rs import ValidationError, ValidationErrorKind, Validator

from gateway.constraints.scanner import Part
from gateway.constraints.validation import describe, validator
from schemas.errors import UnsatisfiedError

# No further text can mend these.
_LASTING = {"type", "falseSchema", "additionalProperties", "propertyNames", "maxLength"}
# Nor these, once the array's last item is whole.
_OF_WHOLE_ITEMS = {"uniqueItems", "maxContains"}
# Whether these apply depends on the rest of the value.
_CONDITIONAL = {"then", "else", "unevaluatedProperties", "unevaluatedItems"}
# A loose part may be why these fail, or they may only wait for the rest of the value.
_UNDECIDED = {"not", "oneOfMultipleValid", "contains", "minContains"}
# Where a union's member fails by one of these, the grammar has left that member too.
_ALWAYS_EXACT = {"type", "const", "enum", "required", "falseSchema", "additionalProperties"}


@dataclass(frozen=True)
class Finding:
    index: int
    """Of the first part that leaves the value invalid however it goes on."""
    message: str
    longest: int | None
    """If that part is a string that is too long, how many characters it may have."""


def first_fault(
    schema: Any, text: bytes, lead: int, parts: Sequence[Part]
) -> tuple[Finding | None, bool]:
    """The fault, and whether later text may yet show another among the parts.

    The value starts at the offset `lead`, and the parts are in the text's order.
    """
    check = validator(schema)
    try:
        last = _Verdict(check, text, lead, parts[-1])
    except RecursionError, ValueError:  # The validator follows about 250 levels.
        raise UnsatisfiedError("The model nested its value too deeply to check.") from None
    if not last.errors:
        return None, last.has_doubts

    def fails(part: Part) -> bool:
        return bool(_Verdict(check, text, lead, part).errors)

    index = bisect_left(parts, True, hi=len(parts) - 1, key=fails)
    verdict = _Verdict(check, text, lead, parts[index])
    limits = [
        error.kind.limit
        for error in verdict.errors
        if isinstance(error.kind, ValidationErrorKind.MaxLength)
        and tuple(error.instance_path) == parts[index].path
    ]
    finding = Finding(index, describe(verdict.errors[0]), max(limits, default=None))
    return finding, verdict.has_doubts


class _Verdict:
    """On the value as far as one part, with whatever is open there closed."""

    def __init__(self, check: Validator, text: bytes, lead: int, part: Part) -> None:
        self._path, self._is_whole = part.path, part.lengths is None and not part.is_key
        # A key's value is only a stand-in.
        self._unwritten = part.is_key and (*part.path, json.loads(text[part.start : part.end]))
        self.has_doubts = False
        found = list(check.iter_errors(json.loads(text[lead : part.end] + part.ending)))
        self.errors = self._certain(found) or ([] if part.ending else found)

    def _certain(self, errors: Iterable[ValidationError]) -> list[ValidationError]:
        """Those errors that will stay. A union's are given as the errors of its members."""
        certain: list[ValidationError] = []
        for error in errors:
            path, kind = tuple(error.instance_path), error.kind
            is_closed = path != self._path[: len(path)] or (self._is_whole and path == self._path)
            if path == self._unwritten:
                continue
            if _is_conditional(error):
                self.has_doubts |= kind.name not in _ALWAYS_EXACT
            elif isinstance(kind, ValidationErrorKind.AnyOf | ValidationErrorKind.OneOfNotValid):
                certain += self._of_union(kind.context) or [error] * is_closed
            elif (
                is_closed
                or kind.name in _LASTING
                or (kind.name in _OF_WHOLE_ITEMS and self._is_whole and path == self._path[:-1])
            ):
                certain.append(error)
            elif kind.name in _UNDECIDED:
                self.has_doubts = True
        return certain

    def _of_union(self, members: list[list[ValidationError]]) -> list[ValidationError]:
        failures = list(map(self._certain, members))
        if all(failures):
            return [error for errors in failures for error in errors]
        kinds = ({error.kind.name for error in errors} for errors in failures)
        self.has_doubts |= any(each and each.isdisjoint(_ALWAYS_EXACT) for each in kinds)
        return []


def _is_conditional(error: ValidationError) -> bool:
    steps = pairwise(["", *error.evaluation_path])
    return any(step in _CONDITIONAL and before != "properties" for before, step in steps)
