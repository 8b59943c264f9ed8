"""From a JSON Schema to rules that spell only valid values.

xgrammar's own converter drops keywords silently and leaves digit runs unbounded, so it is handed
EBNF instead. Separators are fixed, which bounds whitespace and makes keys and punctuation forced.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from typing import Any

from gateway.constraints.arrays import array_rule
from gateway.constraints.cases import Case, Logic
from gateway.constraints.ebnf import Loose, Rules, UnenforceableError, literal
from gateway.constraints.layout import JSON, Layout
from gateway.constraints.numbers import Bound, Number, number_rule
from gateway.constraints.objects import object_rule
from gateway.constraints.schema import Document, Schema
from gateway.constraints.strings import Strings

_FEW_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_KEY_STATES, _KEY_STATES_OF_ONE_OBJECT = 100, 64


class JsonGrammar:
    """Its methods return the name of a rule, or None where no value is valid."""

    def __init__(self, rules: Rules, document: Document, *, is_call: bool = False) -> None:
        self.rules = rules
        self.is_call = is_call
        self.document = document
        self.logic = Logic(document)
        self._values: dict[tuple[tuple[Schema, ...], Layout], str | None] = {}
        self._key_states: set[tuple[frozenset[str], str]] = set()
        self._of_kind = cache(self._write_kind)
        self._strings = Strings(rules)
        self._number = cache(partial(number_rule, rules))

    def value(self, schemas: Sequence[Schema], layout: Layout = JSON) -> str | None:
        """The values that satisfy all the schemas."""
        key = tuple(dict.fromkeys(schema for schema in schemas if schema)), layout
        if key not in self._values:
            self._values[key] = recursive = self.rules.reserve()
            try:
                options = [
                    self._of_kind(kind, case, layout)
                    for case in self.logic.cases(key[0], Case())
                    for kind in ([""] if case.having("enum") else case.kinds())
                ]
            finally:
                del self._values[key]
            self._values[key] = rule = self.any_of(options)
            if rule:
                self.rules.define(recursive, [rule])
        return self._values[key]

    def any_of(self, options: Sequence[str | None]) -> str | None:
        possible = [option for option in options if option]
        return self.rules.add(*possible) if possible else None

    def key_depth(self, names: Sequence[str]) -> int:
        """Within how many characters an unlisted key has to part from these listed ones.

        Each start of a listed key is a state that takes a pass over the vocabulary to compile, so
        a schema has only so many. Within that allowance, the depth is no limit.
        """
        depth, own = 1, frozenset(names)
        states = {(own, "")}
        while longer := {(own, name[:depth]) for name in names if len(name) >= depth}:
            grown = states | longer
            if (
                len(grown) > _KEY_STATES_OF_ONE_OBJECT
                or len(self._key_states | grown) > _KEY_STATES
            ):
                break
            states, depth = grown, depth + 1
        self._key_states |= states
        return depth

    def listed_values(self, case: Case, kind: str = "") -> list[Any] | None:
        """All of the case's values, if it lists them."""
        enums: list[list[Any]] = case.values("enum")
        candidates = min(enums, key=len) if enums else _FEW_VALUES.get(kind)
        if not candidates:
            return candidates
        of_kind = [Schema({"type": kind}, "#")] if kind else []
        negations = [schema.negated() for schema in case.negative + case.settled]
        return self.document.accepted(candidates, [*of_kind, *case.positive, *negations])

    def _write_kind(self, kind: str, case: Case, layout: Layout) -> str | None:
        if (values := self.listed_values(case, kind)) is not None:
            return self.any_of([literal(text) for v in values for text in layout.spellings(v)])
        if not case.allows(kind):
            return None
        if case.negative:
            return self._failing(kind, case, layout)
        if kind == "string":
            return self._strings.rule(case, layout.strings)
        if kind == "object":
            rule = object_rule(self, self.logic.evaluated(case), layout)
        elif kind == "array":
            rule = array_rule(self, self.logic.evaluated(case))
        else:
            rule = self._numeric(kind, case)
        return layout.closed(self.rules, rule) if rule else None

    def _failing(self, kind: str, case: Case, layout: Layout) -> str | None:
        """Settles the first negative schema, by adding a way to fail it."""
        negative, *others = case.negative
        base = replace(case, negative=(), settled=(*case.settled, negative))
        remaining = replace(base, negative=tuple(others))
        if kind == "object" and self._has_another_tag(case, negative):
            return self._of_kind(kind, remaining, layout)
        failures = self.logic.failures(negative, kind)
        ways = failures.ways + self._forbidden_keys(negative, case)

        def failing_by(way: Schema, rest: Sequence[Schema]) -> str | None:
            cases = self.logic.cases([way], replace(base, negative=tuple(rest)))
            return self.any_of([self._of_kind(kind, each, layout) for each in cases])

        if (unrestricted := self._of_kind(kind, replace(case, negative=()), layout)) is None:
            return None
        # Usually one way costs nothing, as when a tag tells a union's members apart.
        for way in ways if len(ways) > 1 else ():
            try:
                if failing_by(way, ()) == unrestricted:
                    return failing_by(way, others)
            except UnenforceableError:
                continue
        rule = self.any_of([failing_by(way, others) for way in ways])
        if rule is None and failures.unwritten:
            # Even for a scalar, it may take the object around it to show the fault.
            if self.rules.loosen(Loose.CONTAINERS | Loose.SCALARS):
                return self._of_kind(kind, remaining, layout)
            reason = f"it needs a value that fails `{failures.unwritten[0]}`"
            raise negative.refusal(negative.origin, reason)
        return rule

    def _has_another_tag(self, case: Case, negative: Schema) -> bool:
        """Whether a key that the case requires has a pattern that the negative schema rules out."""

        def tags(holder: Case, name: str) -> list[Schema]:
            members = (each[name] for each in holder.values("properties") if name in each)
            return [each for each in members if each.keys() == {"type", "pattern"}]

        required = [name for names in case.values("required") for name in names]
        strings = {name: tags(case, name) for name in required}
        return all(
            any(
                own and own[0]["type"] == ["string"] and not self.value(own + tags(other, name))
                for name, own in strings.items()
            )
            for other in self.logic.cases([negative], Case())
        )

    def _forbidden_keys(self, negative: Schema, case: Case) -> list[Schema]:
        """An object also fails a closed schema by having a key that the schema doesn't list."""
        is_closed = negative.get("additionalProperties", {}).get("enum") == []
        if not is_closed or "patternProperties" in negative:
            return []
        names = dict.fromkeys(name for members in case.values("properties") for name in members)
        unlisted = (name for name in names if name not in negative.get("properties", ()))
        return [self.logic.with_key(negative, name) for name in unlisted]

    def _numeric(self, kind: str, case: Case) -> str | None:
        def bounds(inclusive: str, exclusive: str) -> tuple[Bound, ...]:
            return tuple(
                Bound(_exact(value), keyword == exclusive, isinstance(value, float))
                for keyword in (inclusive, exclusive)
                for value in case.values(keyword)
            )

        whole = (Fraction(1),) if kind == "integer" else ()
        divisors = *map(_exact, case.values("multipleOf")), *whole
        lower, upper = bounds("minimum", "exclusiveMinimum"), bounds("maximum", "exclusiveMaximum")
        number = Number(lower, upper, divisors, kind != "integer" or not self.document.is_draft_4)
        try:
            return self._number(number)
        except UnenforceableError as error:
            if self.rules.loosen(Loose.SCALARS):
                return self._number(replace(number, divisors=whole))
            raise case.having("multipleOf")[0].refusal("multipleOf", error) from error


def schema_rule(
    rules: Rules, source: Any, layout: Layout = JSON, *, only_objects: bool = False
) -> str:
    document = Document(source)
    kind = Schema({"type": ["object"]} if only_objects else {}, "#")
    grammar = JsonGrammar(rules, document, is_call=only_objects)
    if (rule := grammar.value([document.root, kind], layout)) is None:
        keywords = ", ".join(f"`{key}`" for key in source) if source else "`false`"
        subject = "object" if only_objects else "value"
        raise UnenforceableError(f"no {subject} satisfies {keywords[:300]} at #")
    return rule


def _exact(number: float) -> Fraction:
    """The decimal that was written, not the nearest binary fraction."""
    return Fraction(json.dumps(number))
