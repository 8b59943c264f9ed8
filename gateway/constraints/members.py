"""Rules for one member of an object: its key, and a value that suits that key."""

from typing import TYPE_CHECKING

from gateway.constraints.cases import Case
from gateway.constraints.ebnf import literal
from gateway.constraints.layout import JSON, Layout
from gateway.constraints.schema import Schema

if TYPE_CHECKING:
    from gateway.constraints.json_grammar import JsonGrammar


def listed_member(grammar: JsonGrammar, case: Case, name: str, layout: Layout) -> str | None:
    accepted = grammar.document.accepted
    if case.having("propertyNames") and not accepted([name], case.values("propertyNames")):
        return None
    schemas: list[Schema] = []
    for schema in case.positive:
        own = [schema["properties"][name]] if name in schema.get("properties", ()) else []
        patterns = schema.get("patternProperties", {})
        own += [each for p, each in patterns.items() if accepted([name], [each.derive(pattern=p)])]
        schemas += own or _additional(schema)
    value = grammar.value(schemas, layout.members or JSON)
    return value and f"{literal(layout.key(name))} {value}"


def unlisted_member(
    grammar: JsonGrammar, case: Case, names: list[str], *, is_empty: bool, layout: Layout
) -> str | None:
    """Unlisted keys are written only where the schema speaks of them, or lists no key at all."""
    patterns = dict.fromkeys(p for each in case.values("patternProperties") for p in each)
    additional = case.values("additionalProperties")
    is_closed = any(_lists_keys(schema, grammar) for schema in case.positive)
    is_free = additional or (is_empty and not patterns and not is_closed)
    options = []
    for pattern in [*patterns, *([None] if is_free else [])]:
        schemas = [
            member
            for schema in case.positive
            for member in (
                [schema["patternProperties"][pattern]]
                if pattern in schema.get("patternProperties", ())
                else _additional(schema)
            )
        ]
        if value := grammar.value(schemas):
            key = _other_key(grammar, case, pattern, [p for p in patterns if p != pattern], names)
            options.append(key and f'{key} ": " {value}')
    if not layout.parameter:
        return grammar.any_of(options)
    if is_empty and any(options) and (patterns or additional):
        keyword = "patternProperties" if patterns else "additionalProperties"
        reason = "this model's format for tool calls needs each parameter to be listed"
        raise case.having(keyword)[0].refusal(keyword, reason)
    return None


def _other_key(
    grammar: JsonGrammar, case: Case, pattern: str | None, others: list[str], names: list[str]
) -> str | None:
    keyword = "patternProperties" if pattern or others else "additionalProperties"
    path = next((schema.path for schema in case.having(keyword)), "#")
    own = Schema({"type": ["string"]} | ({"pattern": pattern} if pattern else {}), path, keyword)
    if pattern:
        names = grammar.document.accepted(names, [own])
    depth = grammar.key_depth(names)
    if starts := dict.fromkeys(_escaped(name[:depth]) for name in names if len(name) >= depth):
        others = [*others, f"^({'|'.join(starts)})"]
    short = [name for name in names if len(name) < depth]
    taken = [own.derive(enum=short), *(own.derive(pattern=other) for other in others)]
    return grammar.value([own, *map(Schema.negated, taken), *case.values("propertyNames")])


def _escaped(text: str) -> str:
    """As a pattern that Python and JSON Schema read alike."""
    return "".join(rf"\x{ord(c):02x}" if c.isascii() and not c.isalnum() else c for c in text)


def _lists_keys(schema: Schema, grammar: JsonGrammar) -> bool:
    """A function with an empty list of parameters takes none. Elsewhere, that list says nothing."""
    if "properties" not in schema or schema.origin:
        return False
    return bool(schema["properties"]) or (grammar.is_call and schema is grammar.document.root)


def _additional(schema: Schema) -> list[Schema]:
    return [schema["additionalProperties"]] if "additionalProperties" in schema else []
