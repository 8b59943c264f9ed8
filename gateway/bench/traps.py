"""Extractions whose schemas tempt a grammar to change a value."""

import json
import random
from collections.abc import Callable
from typing import Any

from gateway.bench.workloads import Json

_TEXT, _WHOLE = {"type": "string"}, {"type": "integer"}
_GOODS = ["lamp", "kettle", "desk", "bicycle", "guitar", "mirror", "printer", "sofa"]
_COLOURS = ["red", "green", "blue", "black", "white", "yellow", "grey", "purple"]
_SHOPS = ["Northway", "Bright Home", "Corner Depot", "Maple Market"]
_REMARKS = ["too late", "well done", "not again", "see you soon"]

# A prompt, a schema and the right value.
_Case = tuple[str, Json, Json]


def _record(properties: Json, required: list[str] | None = None) -> Json:
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required}


def _order(source: random.Random) -> tuple[str, Json, Json]:
    """A prompt, its facts, and a schema for each fact."""
    facts: dict[str, Any] = {"item": source.choice(_GOODS), "colour": source.choice(_COLOURS)}
    facts |= {"shop": source.choice(_SHOPS), "days": source.randint(2, 30)}
    text = "The {item} that I ordered is {colour}. The shop, {shop}, will ship it in {days} days."
    prompt = f"{text.format(**facts)}\n\nGive the {', '.join(facts)} as JSON."
    return prompt, facts, {key: _WHOLE if key == "days" else _TEXT for key in facts}


def _subset(source: random.Random) -> _Case:
    prompt, facts, kinds = _order(source)
    wanted = source.sample(list(facts), source.randint(1, 3))
    truth = {key: value for key, value in facts.items() if key in wanted}
    return prompt, _record({key: kinds[key] for key in truth}), truth


def _optional_keys(source: random.Random) -> _Case:
    """The schema lists them in another order than the prompt does."""
    prompt, facts, kinds = _order(source)
    shuffled = {key: kinds[key] for key in source.sample(list(kinds), len(kinds))}
    return prompt, _record(shuffled, ["item"]), facts


def _quotes(source: random.Random) -> _Case:
    remark, shop = source.choice(_REMARKS), source.choice(_SHOPS)
    forms = f'She said "{remark}" and left', f"{shop}\n{source.randint(2, 99)} High Street"
    return _copied({"note": source.choice(forms)}, _TEXT | {"maxLength": 200})


def _numbers(source: random.Random) -> _Case:
    digits = source.randint(11, 99) / 10
    number = source.choice([float(f"{digits}e-{source.randint(5, 12)}"), round(digits * 111, 1)])
    return _copied({"reading": number}, {"type": "number", "minimum": 0})


def _unique_items(source: random.Random) -> _Case:
    schema = {"type": "array", "items": {"enum": _COLOURS}, "uniqueItems": True}
    return _copied({"colours": source.sample(_COLOURS, 3)}, schema)


def _copied(value: Json, member: Json) -> _Case:
    prompt = f"Repeat this JSON exactly: {json.dumps(value)}"
    return prompt, _record(dict.fromkeys(value, member)), value


TRAPS: dict[str, Callable[[random.Random], _Case]] = {
    "subsets": _subset,
    "optional keys": _optional_keys,
    "quotes": _quotes,
    "numbers": _numbers,
    "unique items": _unique_items,
}


def is_right(answer: Any, truth: Json) -> bool:
    """Letter case and the order of keys aside."""
    one, other = (json.dumps(each, sort_keys=True).lower() for each in (answer, truth))
    return bool(json.loads(one) == json.loads(other))
