"""A real validator: it checks each schema before use, and each finished value after."""

import json
from typing import Any

import jsonschema_rs

from gateway.constraints.ebnf import UnenforceableError
from gateway.constraints.text.dialects import for_validator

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
_DATA_KEYWORDS = frozenset({"const", "default", "enum", "examples"})
# Their keys are names that a user chose, and so may be `pattern` or `const`.
_NAMING_KEYWORDS = frozenset(
    {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
)


def with_strict_patterns(schema: Any) -> Any:
    """A copy of the schema in which jsonschema_rs reads each pattern as the grammar does."""
    if isinstance(schema, list):
        return [with_strict_patterns(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    strict: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword == "pattern" and isinstance(value, str):
            strict[keyword] = for_validator(value)
        elif keyword in _NAMING_KEYWORDS and isinstance(value, dict):
            members: dict[str, Any] = {}
            strict[keyword] = members
            for name, each in value.items():
                key = for_validator(name) if keyword == "patternProperties" else name
                member = with_strict_patterns(each)
                # Two spellings of one pattern both apply.
                members[key] = {"allOf": [members[key], member]} if key in members else member
        else:
            strict[keyword] = value if keyword in _DATA_KEYWORDS else with_strict_patterns(value)
    return strict


def validator(schema: Any) -> jsonschema_rs.Validator:
    """By the draft that the schema names, or else the newest in which it is valid."""
    builders: list[Any] = list(_DRAFTS)
    if isinstance(schema, dict) and "json-schema.org/draft" in str(schema.get("$schema")):
        builders.insert(0, jsonschema_rs.validator_for)
    schema, errors = with_strict_patterns(schema), []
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
