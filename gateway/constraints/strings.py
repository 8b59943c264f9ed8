"""Rules for the strings of a schema."""

from functools import cache, partial

from gateway.constraints.cases import Case
from gateway.constraints.ebnf import Rules, UnenforceableError
from gateway.constraints.regex import Alternation, Regex, exactly, parse
from gateway.constraints.schema import Schema
from gateway.constraints.string_formats import FLAT_FORMATS, STRING_FORMATS
from gateway.constraints.texts import Spelling, Text, text_rule


class Strings:
    """Writes the string rules of one grammar. Equal strings share a rule."""

    def __init__(self, rules: Rules) -> None:
        self._text = cache(partial(text_rule, rules))

    def rule(self, case: Case, spelling: Spelling) -> str | None:
        """The name of the rule for the case's strings, or None if no string is valid."""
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
            return self._text(text, spelling)
        except UnenforceableError as error:
            keywords = ("pattern", "format", "missedPattern", "missedValues")
            schema, keyword = next((s, k) for k in keywords for s in case.having(k))
            raise schema.refusal(schema.origin or keyword, error) from error


def _regex(schema: Schema, keyword: str, pattern: str) -> Regex:
    try:
        return parse(pattern, whole=False)
    except UnenforceableError as error:
        raise schema.refusal(keyword, error) from error
