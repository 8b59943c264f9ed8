"""Rules for the strings of a schema."""

from functools import cache, lru_cache

from gateway.constraints.cases import Case
from gateway.constraints.ebnf import Rules, UnenforceableError
from gateway.constraints.schema import Schema
from gateway.constraints.text.formats import FLAT_FORMATS, STRING_FORMATS, WIDE_FORMATS
from gateway.constraints.text.patterns import parse
from gateway.constraints.text.regex import ANYTHING, Alternation, Regex, Subset, exactly
from gateway.constraints.text.spelling import Spelling
from gateway.constraints.text.texts import Text, Texts

_UNREAD = Subset(ANYTHING, "a syntax that only the validator reads")


class Strings:
    """Writes the string rules of one grammar. Equal strings share a rule."""

    def __init__(self, rules: Rules) -> None:
        self._is_guarded = rules.is_guarded
        self._texts = Texts(rules)

    def rule(self, case: Case, spelling: Spelling) -> str | None:
        """The name of the rule for the case's strings, or None if no string is valid."""
        limits = case.having("maxLength")
        matching = [self._pattern(s, "pattern", s["pattern"]) for s in case.having("pattern")]
        matching += [self._format(s, is_limited=bool(limits)) for s in case.having("format")]
        # A guard closes a string only at a `maxLength` that the user wrote, so a limit that comes
        # from a negated `minLength` is treated as a pattern is.
        if self._is_guarded and not matching and any(schema.origin for schema in limits):
            matching.append(ANYTHING)
        missed = case.having("missedPattern")
        missing = [self._pattern(s, s.origin, s["missedPattern"]) for s in missed]
        missing += [_any_of(tuple(values)) for values in case.values("missedValues")]
        text = Text(tuple(dict.fromkeys(matching)), tuple(missing), *case.count_bounds("Length"))
        try:
            return self._texts.rule(text, spelling)
        except UnenforceableError as error:
            keywords = ("pattern", "format", "missedPattern", "missedValues")
            schema, keyword = next((s, k) for k in keywords for s in case.having(k))
            raise schema.refusal(schema.origin or keyword, error) from error

    def _pattern(self, schema: Schema, keyword: str, pattern: str) -> Regex:
        try:
            return parse(pattern, whole=False)
        except UnenforceableError as error:
            if self._is_guarded:
                return _UNREAD
            raise schema.refusal(keyword, error) from error

    def _format(self, schema: Schema, *, is_limited: bool) -> Regex:
        name = schema["format"]
        if self._is_guarded and name in WIDE_FORMATS:
            return _wide_format(name)
        if not self._is_guarded and is_limited and name in FLAT_FORMATS:
            return _flat_format(name)
        if (pattern := STRING_FORMATS[name]) is None:
            raise schema.refusal("format", f"no grammar can express `{name}`")
        return parse(pattern, whole=True)


# Trees are compared by identity, so it is these caches that let equal strings share a rule.
@lru_cache(maxsize=256)
def _any_of(values: tuple[str, ...]) -> Regex:
    return Alternation(tuple(map(exactly, values)))


@cache
def _wide_format(name: str) -> Regex:
    return Subset(parse(WIDE_FORMATS[name], whole=True), f"the format `{name}`")


@cache
def _flat_format(name: str) -> Regex:
    return Alternation(tuple(parse(pattern, whole=True) for pattern in FLAT_FORMATS[name]))
