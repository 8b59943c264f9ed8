"""Rules for arrays."""

import json
from functools import cache
from typing import TYPE_CHECKING, Any

from gateway.constraints.cases import Case
from gateway.constraints.ebnf import literal, repeated
from gateway.constraints.layout import JSON
from gateway.constraints.schema import Schema

if TYPE_CHECKING:
    from gateway.constraints.json_grammar import JsonGrammar

# Any order takes a rule for each subset. With more values, they come in the schema's order.
_MOST_VALUES_IN_ANY_ORDER = 6
_MOST_UNIQUE_VALUES = 128


def array_rule(grammar: JsonGrammar, case: Case) -> str | None:
    least, most = case.count_bounds("Items")
    if most is not None and least > most:
        return None
    if any(case.values("uniqueItems")) and (most is None or most > 1):
        items = _unique_items(grammar, case, least, most)
    else:
        items = _items(grammar, case, least, most)
    return items and grammar.rules.add(f'"[" {items} "]"')


def _item_schemas(case: Case, position: int) -> list[Schema]:
    schemas = []
    for schema in case.positive:
        if position < len(leading := schema.get("prefixItems", ())):
            schemas.append(leading[position])
        elif "items" in schema:
            schemas.append(schema["items"])
    return schemas


def _items(grammar: JsonGrammar, case: Case, least: int, most: int | None) -> str | None:
    # At least the first item is written by itself, since no separator precedes it.
    leading = max([1, *map(len, case.values("prefixItems"))])
    leading = leading if most is None else min(leading, most)
    is_tuple = any(not schema.origin for schema in case.having("prefixItems"))
    is_open = least > leading or case.having("items") or not is_tuple
    rest: str | None = '""' if least <= leading else None
    if is_open and (item := grammar.value(_item_schemas(case, leading))):
        more = grammar.rules.add(f'", " {item}')
        rest = repeated(more, max(least - leading, 0), most and most - leading)
    for position in reversed(range(leading)):
        item = grammar.value(_item_schemas(case, position))
        separator = '", " ' if position else ""
        going_on = item and rest and f"{separator}{item} {rest}"
        rest = grammar.any_of([going_on, '""' if position >= least else None])
    return rest


def _unique_items(grammar: JsonGrammar, case: Case, least: int, most: int | None) -> str | None:
    values = _distinct_values(grammar, case)
    if values is None or len(values) > _MOST_UNIQUE_VALUES or case.having("prefixItems"):
        reason = f"it needs items from an `enum` of at most {_MOST_UNIQUE_VALUES} values"
        raise case.having("uniqueItems")[0].refusal("uniqueItems", reason)
    any_order = len(values) <= _MOST_VALUES_IN_ANY_ORDER

    @cache
    def rest(unused: tuple[str, ...], count: int) -> str | None:
        options: list[str | None] = ['""'] if count >= least else []
        next_count = min(count + 1, max(least, 1)) if most is None else count + 1
        for at, value in enumerate(unused if count != most else ()):
            then = rest((unused[:at] if any_order else ()) + unused[at + 1 :], next_count)
            options.append(then and f"{literal((', ' if count else '') + value)} {then}")
        return grammar.any_of(options)

    return rest(tuple(values), 0)


def _distinct_values(grammar: JsonGrammar, case: Case) -> list[str] | None:
    values: list[Any] = []
    for each in grammar.logic.cases(_item_schemas(case, 0), Case()):
        for kind in each.kinds():
            if (listed := grammar.listed_values(each, kind)) is None:
                return None
            values += listed
    # To JSON Schema, 1 and 1.0 are one value, and the order of keys doesn't matter.
    by_meaning = {
        json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True): value
        for value in values
    }
    return [text for value in by_meaning.values() if (text := JSON.spell(value))]
