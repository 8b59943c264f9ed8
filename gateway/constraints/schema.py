"""Reads a JSON Schema of any draft into one small dialect.

Annotations are dropped and references are resolved. `oneOf`, `if` and the dependency keywords
become `allOf`, `anyOf` and `not`.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import jsonschema_rs

from gateway.constraints.ebnf import UnenforceableError
from gateway.constraints.references import References
from gateway.constraints.text.formats import STRING_FORMATS
from gateway.constraints.validation import validator, with_strict_patterns
from schemas.errors import first_line

_DEFINITIONS = "urn:definitions"
_COPIED = frozenset(
    {
        *("type", "enum", "required", "pattern", "multipleOf", "uniqueItems"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
        *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
    }
)
_OF_ONE_SCHEMA = (
    *("additionalProperties", "propertyNames", "contains"),
    *("unevaluatedProperties", "unevaluatedItems"),
)


class Schema(dict[str, Any]):
    """Compared by identity. `origin` names the keyword and the path that a user wrote."""

    def __init__(self, keywords: dict[str, Any], path: str, origin: str = "") -> None:
        super().__init__(keywords)
        self.path = path
        self.origin = origin
        # What is derived from a schema is made once, so that recursion meets known schemas again.
        self.blamed: dict[tuple[str, str], Schema] = {}
        self._negation: Schema | None = None

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def derive(self, **keywords: Any) -> Schema:
        return Schema(keywords, self.path, self.origin)

    def negated(self) -> Schema:
        self._negation = self._negation or self.derive(**{"not": self})
        return self._negation

    def refusal(self, keyword: str, reason: object) -> UnenforceableError:
        return UnenforceableError(f"`{keyword}` at {self.path} can't be enforced: {reason}")


class Document:
    def __init__(self, source: Any) -> None:
        self._source = source = with_strict_patterns(source)
        self._references = References(source)
        draft = str(source.get("$schema")) if isinstance(source, dict) else ""
        self._is_before_2019 = "/draft-0" in draft
        self._is_before_2020 = self._is_before_2019 or "/2019-09" in draft
        self._targets: dict[str, Schema] = {}
        self._names: dict[str, str] = {}
        try:
            self.root = self.target(self._reference(source, "#"))
            for target in self._targets.values():
                jsonschema_rs.meta.validate(target)
        except (AttributeError, LookupError, TypeError, jsonschema_rs.ValidationError) as error:
            # A validator checks only its own draft's keywords, and no place that only `$ref` finds.
            cause = first_line(error)[:300]
            raise UnenforceableError(f"a keyword has a value of the wrong type: {cause}") from error
        names = {reference.rpartition("/")[2]: each for reference, each in self._targets.items()}
        self._registry = jsonschema_rs.Registry([(_DEFINITIONS, {"$defs": names})])

    @cached_property
    def is_draft_4(self) -> bool:
        """Whether the validator may read the schema, or a part of it, by draft 4."""
        is_whole = isinstance(validator(self._source), jsonschema_rs.Draft4Validator)
        return is_whole or "/draft-04/" in str(self._source)

    def target(self, reference: str) -> Schema:
        return self._targets[reference]

    def accepted(self, values: Iterable[Any], schemas: Iterable[Schema]) -> list[Any]:
        """The values that satisfy all the schemas."""
        validator = jsonschema_rs.Draft202012Validator(
            {"allOf": [True, *schemas]},
            registry=self._registry,
            validate_formats=True,
            offline=True,
        )
        return [value for value in values if validator.is_valid(value)]

    def _reference(self, source: Any, pointer: str) -> str:
        if pointer not in self._names:
            self._names[pointer] = reference = self._new_reference()
            self._targets[reference] = self._read(source, pointer)
        return self._names[pointer]

    def _new_reference(self) -> str:
        reference = f"{_DEFINITIONS}#/$defs/{len(self._targets)}"
        self._targets[reference] = Schema({}, "#")
        return reference

    def _shared(self, schema: Schema) -> Schema:
        """A reference to a schema that is used twice, so that it isn't copied for validators."""
        self._targets[reference := self._new_reference()] = schema
        return schema.derive(**{"$ref": reference})

    def _read(self, source: Any, path: str) -> Schema:
        if isinstance(source, bool):
            return Schema({} if source else {"enum": []}, path)
        if not isinstance(source, dict):
            raise UnenforceableError(f"{path} is not a schema")
        schema = Schema({key: source[key] for key in source if key in _COPIED}, path)
        _read_scalar_keywords(source, schema)
        self._read_members(source, schema)
        parts = self._read_logic(source, schema)
        for keyword in sorted(source.keys() & {"$ref", "$dynamicRef", "$recursiveRef"}):
            try:
                target = self._references.follow(source, keyword)
            except UnenforceableError as error:
                raise schema.refusal(keyword, error) from error
            if keyword == "$ref":
                schema["$ref"] = self._reference(*target)
            else:
                parts.append(schema.derive(**{"$ref": self._reference(*target)}))
        if parts:
            schema["allOf"] = parts
        return schema

    def _child(self, source: Any, parent: Schema, *steps: str | int) -> Schema:
        for step in steps:
            source = source[step]
        escaped = (str(step).replace("~", "~0").replace("/", "~1") for step in steps)
        return self._read(source, "/".join([parent.path, *escaped]))

    def _children(self, source: Any, parent: Schema, keyword: str) -> list[Schema]:
        places = range(len(source.get(keyword, ())))
        return [self._child(source, parent, keyword, place) for place in places]

    def _read_members(self, source: dict[str, Any], schema: Schema) -> None:
        for keyword in source.keys() & {"properties", "patternProperties"}:
            schema[keyword] = {k: self._child(source, schema, keyword, k) for k in source[keyword]}
        for keyword in source.keys() & _OF_ONE_SCHEMA:
            schema[keyword] = self._child(source, schema, keyword)
        if "contains" in source and not self._is_before_2019:
            schema.update(
                (key, source[key]) for key in source.keys() & {"minContains", "maxContains"}
            )
        is_old_tuple = isinstance(source.get("items"), list)
        leading, rest = ("items", "additionalItems") if is_old_tuple else ("prefixItems", "items")
        if "prefixItems" in source and self._is_before_2020:
            raise schema.refusal("prefixItems", "this schema's draft has no such keyword")
        if source.get(leading):
            schema["prefixItems"] = self._children(source, schema, leading)
        if rest in source:
            schema["items"] = self._child(source, schema, rest)

    def _read_logic(self, source: dict[str, Any], schema: Schema) -> list[Schema]:
        def clause(origin: str, **keywords: Any) -> Schema:
            return Schema(keywords, schema.path, origin)

        def negation(origin: str, *options: Schema) -> Schema:
            return clause(origin, anyOf=list(options)).negated()

        parts = self._children(source, schema, "allOf")
        if "const" in source:
            parts.append(clause("const", enum=[source["const"]]))
        # OpenAPI's annotation. pydantic leaves a tag with a default optional, yet needs it.
        if isinstance(union := source.get("discriminator"), dict) and "propertyName" in union:
            parts.append(clause("discriminator", required=[str(union["propertyName"])]))
        if "anyOf" in source:
            parts.append(clause("anyOf", anyOf=self._children(source, schema, "anyOf")))
        if "not" in source:
            parts.append(negation("not", self._child(source, schema, "not")))
        if "oneOf" in source:
            options = [self._shared(each) for each in self._children(source, schema, "oneOf")]
            negations = [negation("oneOf", option) for option in options]
            alone = [
                clause("oneOf", allOf=[option, *negations[:at], *negations[at + 1 :]])
                for at, option in enumerate(options)
            ]
            parts.append(clause("oneOf", anyOf=alone))
        if "if" in source and source.keys() & {"then", "else"}:
            test = self._shared(self._child(source, schema, "if"))
            outcomes = {"then": [test], "else": [negation("if", test)]}
            for keyword in source.keys() & outcomes:
                outcomes[keyword].insert(0, self._child(source, schema, keyword))
            parts.append(clause("if", anyOf=[clause("if", allOf=o) for o in outcomes.values()]))
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needs in source.get(keyword, {}).items():
                if isinstance(needs, list):
                    present = clause(keyword, required=[*dict.fromkeys([name, *needs])])
                else:
                    consequence = self._child(source, schema, keyword, name)
                    present = clause(keyword, required=[name], allOf=[consequence])
                absent = clause(keyword, properties={name: clause(keyword, enum=[])})
                parts.append(clause(keyword, anyOf=[absent, present]))
        return parts


def _read_scalar_keywords(source: dict[str, Any], schema: Schema) -> None:
    if isinstance(source.get("type"), str):
        schema["type"] = [source["type"]]
    if source.get("format") in STRING_FORMATS:
        schema["format"] = source["format"]
    # Draft 4 marks an inclusive bound as exclusive with a flag.
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
