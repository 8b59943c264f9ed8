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
from gateway.constraints.ebnf import Rules, UnenforceableError, literal
from gateway.constraints.layout import JSON, Layout
from gateway.constraints.numbers import Bound, Number, number_rule
from gateway.constraints.objects import object_rule
from gateway.constraints.regex import Alternation, Regex, exactly, parse
from gateway.constraints.schema import Document, Schema
from gateway.constraints.string_formats import FLAT_FORMATS, STRING_FORMATS
from gateway.constraints.texts import Text, text_rule

_FEW_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


class JsonGrammar:
    """Its methods return the name of a rule, or None where no value is valid."""

    def __init__(self, rules: Rules, document: Document) -> None:
        self.rules = rules
        self.document = document
        self.logic = Logic(document)
        self._values: dict[tuple[tuple[Schema, ...], Layout], str | None] = {}
        self._of_kind = cache(self._write_kind)
        self._text = cache(partial(text_rule, rules))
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
            return self._string(case, layout)
        if kind == "object":
            rule = object_rule(self, case, layout)
        elif kind == "array":
            rule = array_rule(self, case)
        else:
            rule = self._numeric(kind, case)
        return layout.closed(self.rules, rule) if rule else None

    def _failing(self, kind: str, case: Case, layout: Layout) -> str | None:
        """Settles the first negative schema, by adding a way to fail it."""
        negative, *others = case.negative
        base = replace(case, negative=(), settled=(*case.settled, negative))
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
            reason = f"it needs a value that fails `{failures.unwritten[0]}`"
            raise negative.refusal(negative.origin, reason)
        return rule

    def _forbidden_keys(self, negative: Schema, case: Case) -> list[Schema]:
        """An object also fails a closed schema by having a key that the schema doesn't list."""
        is_closed = negative.get("additionalProperties", {}).get("enum") == []
        if not is_closed or "patternProperties" in negative:
            return []
        names = dict.fromkeys(name for members in case.values("properties") for name in members)
        unlisted = (name for name in names if name not in negative.get("properties", ()))
        return [self.logic.with_key(negative, name) for name in unlisted]

    def _string(self, case: Case, layout: Layout) -> str | None:
        matching = [_regex(s, "pattern", s["pattern"]) for s in case.having("pattern")]
        for schema in case.having("format"):
            if (pattern := STRING_FORMATS[schema["format"]]) is None:
                raise schema.refusal("format", f"no grammar can express `{schema['format']}`")
            flat = FLAT_FORMATS.get(schema["format"]) if case.having("maxLength") else None
            matching.append(Alternation(tuple(parse(p, whole=True) for p in flat or [pattern])))
        missing = [_regex(s, s.origin, s["missedPattern"]) for s in case.having("missedPattern")]
        missing += [Alternation(tuple(map(exactly, each))) for each in case.values("missedValues")]
        text = Text(tuple(dict.fromkeys(matching)), tuple(missing), *case.count_bounds("Length"))
        try:
            return self._text(text, layout.strings)
        except UnenforceableError as error:
            keywords = ("pattern", "format", "missedPattern", "missedValues")
            schema, keyword = next((s, k) for k in keywords for s in case.having(k))
            raise schema.refusal(schema.origin or keyword, error) from error

    def _numeric(self, kind: str, case: Case) -> str | None:
        def bounds(inclusive: str, exclusive: str) -> tuple[Bound, ...]:
            return tuple(
                Bound(_exact(value), keyword == exclusive, isinstance(value, float))
                for keyword in (inclusive, exclusive)
                for value in case.values(keyword)
            )

        divisors = tuple(map(_exact, [*case.values("multipleOf"), *[1] * (kind == "integer")]))
        lower, upper = bounds("minimum", "exclusiveMinimum"), bounds("maximum", "exclusiveMaximum")
        may_have_point = kind != "integer" or not self.document.is_draft_4
        try:
            return self._number(Number(lower, upper, divisors, may_have_point))
        except UnenforceableError as error:
            raise case.having("multipleOf")[0].refusal("multipleOf", error) from error


def schema_rule(
    rules: Rules, source: Any, layout: Layout = JSON, *, only_objects: bool = False
) -> str:
    document = Document(source)
    kind = Schema({"type": ["object"]} if only_objects else {}, "#")
    if (rule := JsonGrammar(rules, document).value([document.root, kind], layout)) is None:
        keywords = ", ".join(f"`{key}`" for key in source) if source else "`false`"
        subject = "object" if only_objects else "value"
        raise UnenforceableError(f"no {subject} satisfies {keywords[:300]} at #")
    return rule


def _regex(schema: Schema, keyword: str, pattern: str) -> Regex:
    try:
        return parse(pattern, whole=False)
    except UnenforceableError as error:
        raise schema.refusal(keyword, error) from error


def _exact(number: float) -> Fraction:
    """The decimal that was written, not the nearest binary fraction."""
    return Fraction(json.dumps(number))
