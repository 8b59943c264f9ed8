"""Rules for arrays."""

import json
import math
from functools import cache
from itertools import compress, product
from operator import sub
from typing import TYPE_CHECKING, Any

from gateway.constraints.cases import Case
from gateway.constraints.ebnf import Loose, literal, repeated
from gateway.constraints.layout import JSON
from gateway.constraints.scanner import meaning_of
from gateway.constraints.schema import Schema

if TYPE_CHECKING:
    from gateway.constraints.json_grammar import JsonGrammar

# Any order takes a rule for each subset. With more values, a guard checks for repeats, or else
# they come in the schema's order.
_MOST_VALUES_IN_ANY_ORDER = 6
_MOST_UNIQUE_VALUES = 128
_MOST_COUNTING_STATES = 2000


def array_rule(grammar: JsonGrammar, case: Case) -> str | None:
    least, most = case.count_bounds("Items")
    if most is not None and least > most:
        return None
    is_unique = any(case.values("uniqueItems")) and (most is None or most > 1)
    write = _unique_items if is_unique else _items
    items = write(grammar, case, least, most)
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
    if case.having("contains"):
        return _containing(grammar, case, least, most)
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


def _containing(grammar: JsonGrammar, case: Case, least: int, most: int | None) -> str | None:
    """Counts the items, and for each `contains` how many matches are still owed."""
    wanted = case.values("contains")
    owed = tuple(int(schema.get("minContains", 1)) for schema in case.having("contains"))
    last = max([1, least, *map(len, case.values("prefixItems"))]) if most is None else most
    if (last + 1) * math.prod(count + 1 for count in owed) * 2 ** len(owed) > _MOST_COUNTING_STATES:
        if not grammar.rules.loosen(Loose.CONTAINERS):
            raise case.having("contains")[0].refusal("contains", "there is too much to count")
        plain = (
            each.derive(**{k: each[k] for k in each if k != "contains"}) for each in case.positive
        )
        return _items(grammar, Case(tuple(plain)), least, most)
    if case.having("maxContains") and not grammar.rules.loosen(Loose.CONTAINERS):
        raise case.having("maxContains")[0].refusal("maxContains", "no grammar can express it")

    rest: dict[tuple[int, ...], str | None] = {}
    for position in reversed(range(last + 1)):
        schemas, separator = _item_schemas(case, position), '", " ' if position else ""
        # With no upper bound, the last position stands for all later ones, and leads to itself.
        is_loop, following = position == last and most is None, rest
        rest = {}
        for debts in product(*(range(count + 1) for count in owed)):
            options = ['""' if position >= least and not any(debts) else None]
            for hits in product(*(range(min(debt, 1) + 1) for debt in debts)):
                then = (rest if is_loop else following).get(
                    tuple(map(sub, debts, hits, strict=True))
                )
                item = then and grammar.value([*schemas, *compress(wanted, hits)])
                options.append(item and f"{separator}{item} {then}")
            rest[debts] = rule = grammar.any_of(options)
            if is_loop and rule and (item := grammar.value(schemas)):
                rest[debts] = grammar.rules.add(f"({separator}{item})* {rule}")
    return rest[owed]


def _unique_items(grammar: JsonGrammar, case: Case, least: int, most: int | None) -> str | None:
    is_plain = not case.having("prefixItems") and not case.having("contains")
    values = _distinct_values(grammar, case) if is_plain else None
    any_order = values is not None and len(values) <= _MOST_VALUES_IN_ANY_ORDER
    if not any_order and grammar.rules.loosen(Loose.ITEMS):
        if values is not None:
            most = len(values) if most is None else min(most, len(values))
        return _items(grammar, case, least, most) if most is None or least <= most else None
    if values is None or len(values) > _MOST_UNIQUE_VALUES:
        reason = f"it needs items from an `enum` of at most {_MOST_UNIQUE_VALUES} values"
        raise case.having("uniqueItems")[0].refusal("uniqueItems", reason)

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
    by_meaning = {meaning_of(json.dumps(value)): value for value in values}
    return [text for value in by_meaning.values() if (text := JSON.spell(value))]
