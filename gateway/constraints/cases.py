"""The logic of schemas: splitting `anyOf` into cases, and turning `not` into ways to fail."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from gateway.constraints.schema import Document, Schema

KEYWORDS_OF = {
    "object": {
        *("properties", "patternProperties", "additionalProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties", "unevaluatedProperties"),
    },
    "array": {
        *("items", "prefixItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "unevaluatedItems"),
    },
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "boolean": set(),
    "null": set(),
}
_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "number": (int, float),
    "integer": (int, float),
}


@dataclass(frozen=True)
class Case:
    """A value must meet the own keywords of each positive schema, and fail each negative one."""

    positive: tuple[Schema, ...] = ()
    negative: tuple[Schema, ...] = ()
    settled: tuple[Schema, ...] = ()
    """Negative schemas that a positive one already makes fail."""

    def having(self, keyword: str) -> list[Schema]:
        return [schema for schema in self.positive if keyword in schema]

    def values(self, keyword: str) -> list[Any]:
        return [schema[keyword] for schema in self.having(keyword)]

    def count_bounds(self, noun: str) -> tuple[int, int | None]:
        """The tightest `min<noun>` and `max<noun>`."""
        least = max(map(int, self.values(f"min{noun}")), default=0)
        return least, min(map(int, self.values(f"max{noun}")), default=None)

    def allows(self, kind: str) -> bool:
        return all(_is_among(kind, types) for types in self.values("type"))

    def kinds(self) -> list[str]:
        """With no `type`, the keywords tell what was meant: `properties` asks for an object."""
        if not self.having("type"):
            used = {keyword for schema in self.positive for keyword in schema}
            return [kind for kind, own in KEYWORDS_OF.items() if own & used] or list(KEYWORDS_OF)
        numeric = "number" if self.allows("number") else "integer"
        kinds = (numeric if kind == "number" else kind for kind in KEYWORDS_OF)
        return [kind for kind in kinds if self.allows(kind)]


def _is_among(kind: str, types: Sequence[str]) -> bool:
    return kind in types or (kind == "integer" and "number" in types)


@dataclass(frozen=True)
class Failures:
    ways: list[Schema]
    """A value that meets any of these fails the schema."""
    unwritten: list[str]
    """Keywords that it could also fail, in ways that we can't write as a schema."""


class Logic:
    def __init__(self, document: Document) -> None:
        self._document = document
        # The same schema objects each time, so that a recursive schema leads to known cases.
        self.failures = cache(self._failures)
        self.with_key = cache(lambda schema, name: schema.derive(required=[name]))
        self._either = cache(lambda *schemas: schemas[0].derive(anyOf=list(schemas)))

    def cases(self, schemas: Sequence[Schema], case: Case) -> Iterator[Case]:
        """The ways to meet all the schemas as well as `case`."""
        pending = list(reversed(schemas))
        while pending:
            if (schema := pending.pop()) in case.positive:
                continue
            negative = (schema["not"],) if "not" in schema else ()
            case = replace(
                case, positive=(*case.positive, schema), negative=case.negative + negative
            )
            pending += reversed(self._parts(schema))
            if "anyOf" in schema:
                for option in schema["anyOf"]:
                    yield from self.cases([option, *reversed(pending)], case)
                return
        yield case

    def evaluated(self, case: Case) -> Case:
        """The case, with each `unevaluated...` keyword spelled out for its own branches."""
        added = []
        for schema in case.having("unevaluatedProperties"):
            inner = self._within(schema, case)
            if not (
                inner.having("additionalProperties") or inner.having("unevaluatedProperties")[1:]
            ):
                known = {
                    keyword: {
                        key: schema.derive() for each in inner.values(keyword) for key in each
                    }
                    for keyword in ("properties", "patternProperties")
                }
                rest = schema["unevaluatedProperties"]
                added.append(schema.derive(**known, additionalProperties=rest))
        for schema in case.having("unevaluatedItems"):
            inner = self._within(schema, case)
            if not (inner.having("items") or inner.having("unevaluatedItems")[1:]):
                leading = [schema.derive()] * max(map(len, inner.values("prefixItems")), default=0)
                rest = schema["unevaluatedItems"]
                if contained := inner.values("contains"):
                    rest = self._either(rest, *contained)
                added.append(schema.derive(prefixItems=leading, items=rest))
        return replace(case, positive=(*case.positive, *added))

    def _within(self, schema: Schema, case: Case) -> Case:
        """The schema, and then those of the case that it brings in."""
        found = [schema]
        for each in found:
            parts = dict.fromkeys([*self._parts(each), *each.get("anyOf", ())])
            found += [part for part in parts if part in case.positive and part not in found]
        return Case(tuple(found))

    def _parts(self, schema: Schema) -> list[Schema]:
        target = [self._document.target(schema["$ref"])] if "$ref" in schema else []
        return [*target, *schema.get("allOf", ())]

    def _failures(self, schema: Schema, kind: str) -> Failures:
        """How a value of this kind can fail the schema."""
        if "type" in schema and not _is_among(kind, schema["type"]):
            if kind != "number" or "integer" not in schema["type"]:
                return Failures([schema.derive()], [])
            return Failures([], ["type"])
        failures = Failures([], [])
        own = KEYWORDS_OF["number" if kind == "integer" else kind] | {"enum", "anyOf", "not"}
        for keyword in sorted(schema.keys() & own, reverse=True):
            if (ways := _ways_to_fail(schema, keyword, kind)) is None:
                failures.unwritten.append(keyword)
            failures.ways.extend(ways or ())
        failures.ways.extend(_blaming(schema, part).negated() for part in self._parts(schema))
        return failures


def _blaming(negative: Schema, part: Schema) -> Schema:
    """The part, with the place of the `not` or `oneOf` that negates it, for error messages."""
    key = negative.path, negative.origin
    return part.blamed.setdefault(key, negative.derive(**part))


def _ways_to_fail(schema: Schema, keyword: str, kind: str) -> list[Schema] | None:
    derive, value = schema.derive, schema[keyword]
    match keyword:
        case "not":
            return [value]
        case "anyOf":
            return [derive(allOf=[_blaming(schema, option).negated() for option in value])]
        case "enum":
            listed = [each for each in value if type(each) in _PYTHON_TYPES[kind]]
            return _other_than(listed, schema, kind)
        case "required":
            return [derive(properties={name: derive(enum=[])}) for name in value]
        case "properties":
            return [
                derive(required=[name], properties={name: _blaming(schema, member).negated()})
                for name, member in value.items()
            ]
        case "items" if "prefixItems" not in schema:
            first = derive(allOf=[_blaming(schema, value).negated()])
            return [derive(minItems=1, prefixItems=[first])]
        case "pattern":
            return [derive(missedPattern=value)]
        case "minLength" | "minItems" | "minProperties":
            return [derive(**{f"max{keyword[3:]}": value - 1})] if value else []
        case "maxLength" | "maxItems" | "maxProperties":
            return [derive(**{f"min{keyword[3:]}": value + 1})]
    return [derive(**{_OPPOSITE_BOUNDS[keyword]: value})] if keyword in _OPPOSITE_BOUNDS else None


def _other_than(values: list[Any], schema: Schema, kind: str) -> list[Schema] | None:
    derive = schema.derive
    if not values:
        return [derive()]
    if kind == "string":
        return [derive(missedValues=values)]
    if kind in ("object", "array"):
        return None
    points = sorted(values)
    gaps = zip([None, *points], [*points, None], strict=True)
    bounds = ({"exclusiveMinimum": low, "exclusiveMaximum": high} for low, high in gaps)
    return [derive(**{k: v for k, v in gap.items() if v is not None}) for gap in bounds]
