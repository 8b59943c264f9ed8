"""Rules for objects. Listed keys come in the schema's order, and then any others."""

from typing import TYPE_CHECKING

from gateway.constraints.cases import Case
from gateway.constraints.ebnf import literal, repeated
from gateway.constraints.layout import JSON, Layout
from gateway.constraints.schema import Schema

if TYPE_CHECKING:
    from gateway.constraints.json_grammar import JsonGrammar


def object_rule(grammar: JsonGrammar, case: Case, layout: Layout) -> str | None:
    required = dict.fromkeys(name for names in case.values("required") for name in names)
    listed = dict.fromkeys(name for members in case.values("properties") for name in members)
    members = {name: _member(grammar, case, name, layout) for name in listed | required}
    if any(members[name] is None for name in required):
        return None
    possible = {name: member for name, member in members.items() if member}
    other = _other_member(grammar, case, list(members), is_empty=not possible, layout=layout)

    least, most = case.count_bounds("Properties")
    # Other keys could repeat, so only the first of them is sure to count.
    if other and least > len(possible) + 1:
        reason = "a grammar can't keep unlisted keys from repeating"
        raise case.having("minProperties")[0].refusal("minProperties", reason)
    if most is not None and not other and most >= len(possible):
        most = None
    separator = "" if layout.parameter else f"{literal(', ')} "
    # Working backwards, `rest[count]` spells what may follow once `count` members are written.
    counts = range((max(least, 1) if most is None else min(most, len(possible))) + 1)
    rest = [_ending(grammar, other, separator, count, least, most) for count in counts]
    for name, member in reversed(possible.items()):
        following = [*rest[1:], rest[-1] if most is None else None]
        rest = [
            grammar.any_of(
                [
                    then and f"{separator if count else ''}{member} {then}",
                    None if name in required else rest[count],
                ]
            )
            for count, then in enumerate(following)
        ]
    if rest[0] is None or layout.parameter:
        return rest[0]
    return grammar.rules.add(f'"{{" {rest[0]} "}}"')


def _ending(
    grammar: JsonGrammar,
    other: str | None,
    separator: str,
    count: int,
    least: int,
    most: int | None,
) -> str | None:
    options = ['""'] if count >= least else []
    if other and count + 1 >= least and count != most:
        more = repeated(grammar.rules.add(separator + other), 0, most and most - count - 1)
        options.append(f"{separator if count else ''}{other} {more}")
    return grammar.any_of(options)


def _member(grammar: JsonGrammar, case: Case, name: str, layout: Layout) -> str | None:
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


def _other_member(
    grammar: JsonGrammar, case: Case, names: list[str], *, is_empty: bool, layout: Layout
) -> str | None:
    """Unlisted keys are written only where the schema describes them, or lists no key at all."""
    patterns = dict.fromkeys(p for each in case.values("patternProperties") for p in each)
    additional = case.values("additionalProperties")
    is_free = is_empty and not patterns and (additional or not any(map(_lists_keys, case.positive)))
    options = []
    for pattern in [*patterns, *([None] if is_free or any(additional) else [])]:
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
    taken = [own.derive(enum=names), *(own.derive(pattern=other) for other in others)]
    return grammar.value([own, *map(Schema.negated, taken), *case.values("propertyNames")])


def _lists_keys(schema: Schema) -> bool:
    return "properties" in schema and not schema.origin


def _additional(schema: Schema) -> list[Schema]:
    return [schema["additionalProperties"]] if "additionalProperties" in schema else []
