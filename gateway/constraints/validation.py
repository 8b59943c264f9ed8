"""A real validator: it checks each schema before use, and each finished value after."""

import json
from typing import Any

import jsonschema_rs

from gateway.constraints.ebnf import UnenforceableError

_DRAFTS = (
    jsonschema_rs.Draft202012Validator,
    jsonschema_rs.Draft7Validator,
    jsonschema_rs.Draft4Validator,
)


class _Annotation:
    def __init__(self, *_: object) -> None: ...

    def validate(self, instance: object) -> None: ...


# Draft 7 lets a validator assert these, and later drafts don't.
_ANNOTATIONS = dict.fromkeys(("contentEncoding", "contentMediaType"), _Annotation)


def validator(schema: Any) -> jsonschema_rs.Validator:
    """By the draft that the schema names, or else the newest in which it is valid."""
    builders: list[Any] = list(_DRAFTS)
    if isinstance(schema, dict) and "json-schema.org/draft" in str(schema.get("$schema")):
        builders.insert(0, jsonschema_rs.validator_for)
    errors = []
    for build in builders:
        try:
            built: jsonschema_rs.Validator = build(
                schema, validate_formats=True, offline=True, keywords=_ANNOTATIONS
            )
        except jsonschema_rs.ValidationError as error:
            errors.append(error)
        else:
            return built
    raise UnenforceableError(describe(errors[0]))


def check_schema(schema: Any) -> str:
    """Stands where a grammar's writer would, for a schema that is only validated against."""
    validator(schema)
    return ""


def violation(schema: Any, text: str) -> str | None:
    """What is wrong with the text as a value of the schema, if anything."""
    try:
        validator(schema).validate(json.loads(text, parse_constant=_refuse_constant))
    except jsonschema_rs.ValidationError as error:
        return describe(error)
    except (ValueError, RecursionError) as error:
        return f"it can't be read as JSON: {error}"
    return None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}")


def describe(error: jsonschema_rs.ValidationError) -> str:
    return f"{error.message[:300]}, at {'/'.join(['#', *map(str, error.instance_path)])}"
