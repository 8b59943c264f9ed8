"""A text's grammar means what the validator means, and can spell every valid string."""

import json
import random
import re

import pytest

from gateway.constraints.compiler import regex_ebnf
from gateway.constraints.ebnf import Loose, Rules, UnenforceableError
from gateway.constraints.json_grammar import schema_rule
from gateway.constraints.text.dialects import for_validator
from gateway.constraints.text.formats import STRING_FORMATS
from gateway.constraints.text.patterns import parse
from gateway.constraints.text.spelling import Spelling
from gateway.constraints.text.texts import Text, text_rule
from gateway.constraints.validation import validator, violation
from tests.support.grammars import Language

EXACT = Loose(0)
ESCAPED = ["12 Main St\nSpringfield", 'He said "no"', "C:\\Users\\ann"]
URL = "https://docs.example.com/guides/structured-output/strings?page=2"
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
MAILBOX = r"^(?!\.)(?!.*\.\.)[\w'+.-]*[\w+-]@([a-z0-9][a-z0-9-]*\.)+[a-z]{2,}$"


class Strings:
    """The strings that a schema's grammar can spell."""

    def __init__(self, keywords, *, is_guarded=True):
        rules, schema = Rules(is_guarded=is_guarded), {"type": "string"} | keywords
        self.is_valid = validator(schema).is_valid
        self.language = Language(rules.text(schema_rule(rules, schema)))
        self.loose = rules.loose

    def __contains__(self, value):
        return json.dumps(value, ensure_ascii=False) in self.language

    def samples(self, count, max_bytes=600):
        return [json.loads(text) for text in self.language.samples(count, max_bytes)]


@pytest.mark.parametrize("is_guarded", [True, False])
@pytest.mark.parametrize(
    ("keywords", "valid", "invalid"),
    [
        ({"pattern": r"^(?!\.)[\w\-.]{1,80}$"}, ["a.b-c", "a" * 80], [".a", "", "a" * 81]),
        ({"pattern": r"^[\p{L}\p{N} ]+$"}, ["Åse 7", "東京"], ["a-b", "€"]),
        ({"pattern": r"^\p{Lu}\P{Lu}\pL\p{Script=Greek}$"}, ["Éébλ"], ["éébλ", "Éébl"]),
        ({"pattern": "(?i)yes"}, ["YES", "oh, yEs!"], ["ye s"]),
        ({"pattern": "^(?i:é)a$"}, ["Éa", "éa"], ["éA"]),
        ({"pattern": r"(?i)^\W[^k]$"}, ["-a"], ["ka", "sa", "-K", "-\u212a"]),
        ({"pattern": "(?s)^a.b$"}, ["a\nb"], ["ab"]),
        ({"pattern": "^(?i)a(?s:.).$"}, ["A\nb"], ["Ab\n"]),
        ({"pattern": "(?x)^a [ b]$"}, ["a ", "ab"], ["a b"]),
        ({"pattern": "(?m)^b$"}, ["a\nb\nc"], ["ab"]),
        ({"pattern": DECIMAL}, ["-1.50", ".5", "007"], ["", "+", "-.", "1e3"]),
        ({"pattern": r"\bcat\b"}, ["a cat.", "cat", "écat"], ["cats", "_cat"]),
        ({"pattern": r"^[a-z-]+(?<!-)$"}, ["a-b"], ["a-"]),
        ({"pattern": r"^(?=.*\d)(?=.*[A-Z])\w+$"}, ["a1B"], ["a1b", "aB"]),
        ({"pattern": r"^(?<year>\d{4})-(?P<month>\d\d)$"}, ["2024-01"], ["24-01"]),
        ({"pattern": r"^\u{1F600}\ud83d\ude00\x{e9}\cJ[^]\/$"}, ["😀😀é\n\n/"], ["😀"]),
        ({"pattern": r"\A[\w-.]{,2}\_{x}[[:digit:]]\Z"}, ["-._{x}1"], ["abc_{x}1", "_{x}d"]),
        ({"pattern": "^[a-z0-9 ]+$", "minLength": 3, "maxLength": 4000}, ["a" * 4000], ["ab"]),
        ({"pattern": "^[a-z][a-z0-9]*$", "maxLength": 300}, ["a" * 300], ["a" * 301, "1"]),
        ({"pattern": "^https://", "format": "uri"}, [URL], ["http://a.b", "https://a b"]),
        ({"pattern": r"^P(?!.*W)\d", "format": "duration"}, ["P1DT2H"], ["P1W", "PT1H"]),
        ({"minLength": 8}, ESCAPED, ['"\n\n\n\n\n"']),
        ({"format": "uri"}, ["HTTP://[::1]:65535/a%20b", "news:a.b", "x://h/?a#b"], ["a", "a:%"]),
        ({"format": "uri-reference"}, ["", "../a?b", "//host/x"], ["a b"]),
        ({"format": "iri"}, ["https://例え.jp/é"], ["é"]),
        ({"format": "ipv6"}, ["::", "1:2:3:4::5", "::ffff:1.2.3.4"], ["1::2::3", "1:2:3"]),
        ({"format": "date-time"}, ["2024-02-29T12:00:00.123456789Z"], ["2023-02-29T12:00:00Z"]),
    ],
    ids=str,
)
def test_real_patterns_are_exact(keywords, valid, invalid, is_guarded):
    strings = Strings(keywords, is_guarded=is_guarded)
    assert strings.loose == EXACT
    for value in valid + invalid:
        assert (value in strings) == strings.is_valid(value) == (value in valid), value
    assert all(map(strings.is_valid, strings.samples(10)))


@pytest.mark.parametrize(
    ("keywords", "loose", "valid", "invalid"),
    [
        ({"maxLength": 200}, Loose.LENGTHS, [*ESCAPED, "é" * 200], ["a" * 201]),
        ({"minLength": 1, "maxLength": 2**31}, Loose.LENGTHS, ESCAPED, [""]),
        ({"minLength": 10, "maxLength": 50}, Loose.LENGTHS, ESCAPED, ["\n" * 9, "a" * 51]),
        ({"minLength": 100}, Loose.SCALARS, ["\n" * 100], ["a" * 99]),
        ({"not": {"minLength": 100}}, Loose.SCALARS, ESCAPED, ["a" * 100]),
        ({"pattern": "^.{1,200}$"}, Loose.SCALARS, ESCAPED[1:], ["", "a\nb", '"' + "a" * 200]),
        ({"pattern": r"^[\s\S]{1,200}$"}, Loose.SCALARS, ESCAPED, ["a" * 201]),
        ({"format": "uri", "maxLength": 100}, Loose.SCALARS, [URL, URL + "0" * 36], ["a b"]),
        ({"pattern": "^([A-Za-z]+ ?)+$", "maxLength": 200}, Loose.SCALARS, ["a " * 100], ["a  "]),
        ({"pattern": r"^(\S+\s+){0,99}\S+$"}, Loose.SCALARS, ESCAPED, [" a"]),
        ({"pattern": r"^\p{L}{1,50}$"}, Loose.SCALARS, ["é" * 50], ["1"]),
        ({"pattern": r"^(['\"])\w+\1$"}, Loose.SCALARS, ["'a'", '"a"'], ["'a"]),
        ({"pattern": r"^(a)?b\1$"}, Loose.SCALARS, ["b", "aba"], ["bb"]),
        ({"pattern": r"^(?!(.)\1)[ab]+$"}, Loose.SCALARS, ["ab"], ["c"]),
        ({"pattern": "a.{20}$"}, Loose.SCALARS, ["a" * 21], ["b" * 21]),
        ({"format": "regex"}, Loose.SCALARS, [r"^\d+$"], []),
        ({"format": "hostname"}, Loose.SCALARS, ["a-b-c-d-e.xn--p1ai"], ["-a", "a" * 64]),
        ({"format": "email"}, Loose.SCALARS, ["a.b.c.d.e!@x", '"a b"@[1.2.3.4]'], ["a", "a@"]),
        (
            {"format": "email", "pattern": MAILBOX, "maxLength": 254},
            Loose.SCALARS,
            ["o'brien+x@mail.ox.ac.uk"],
            ["a..b@x.com", "a@b"],
        ),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_guarded_grammar_says_how_it_is_loose(keywords, loose, valid, invalid):
    strings = Strings(keywords)
    assert strings.loose == loose
    assert all(map(strings.is_valid, valid))
    assert [value for value in valid + invalid if value in strings] == valid


@pytest.mark.parametrize("name", STRING_FORMATS)
def test_a_format_is_valid_or_declared_loose(name):
    strings = Strings({"format": name})
    samples = strings.samples(60, 3000)
    assert samples
    assert strings.loose == Loose.SCALARS or all(map(strings.is_valid, samples))


def test_the_patterns_of_one_grammar_share_its_time_to_compile():
    def loose(count):
        members = {str(n): {"pattern": f"^{n}[a-z]+(-[a-z]+)*$", "maxLength": 24} for n in count}
        rules = Rules(is_guarded=True)
        schema_rule(rules, {"properties": members, "required": [*members], "maxProperties": 99})
        return rules.loose & Loose.SCALARS

    assert not loose(range(2))
    assert loose(range(20))


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (r"(a)\1", "a back-reference"),
        ("(?>a|ab)c", "an atomic group"),
        (r"\p{Elvish}", "no property `Elvish`"),
        ("(a", "can't be read"),
        ("(?=b)a", "no text matches"),
        ("(?=.*a.{30}$).*", "too intricate"),
    ],
)
def test_an_expression_with_no_guard_is_refused(pattern, cause):
    with pytest.raises(UnenforceableError, match=cause):
        regex_ebnf(pattern)


def test_a_text_between_tags_never_holds_its_closer():
    rules = Rules()
    text = Text((parse(r"(?s)(?!x).*", whole=True),))
    language = Language(rules.text(text_rule(rules, text, Spelling(closer="</p>"))))
    assert 'a "<b>"\n</p>' in language
    assert "x</p>" not in language
    assert "a</p>b</p>" not in language


def test_only_patterns_are_translated_for_the_validator():
    loose = r"^[\w-.]+\Z"
    schema = {
        "properties": {"const": {"pattern": loose}, "a": {"const": {"pattern": loose}}},
        "patternProperties": {r"^\_": {"minimum": 1}, r"^\x{5f}": {"maximum": 2}},
    }
    assert violation(schema, json.dumps({"const": "a-b", "a": {"pattern": loose}, "_": 1})) is None
    for value in ({"const": "a b"}, {"_": 0}, {"_": 3}):
        assert violation(schema, json.dumps(value))


ATOMS = ["a", "b", "B", ".", "[^a]", "[ab]", r"\d", r"\w", r"\W", "é", '"', r"\n", "-", r"[\w-]"]
ANCHORS = ["^", r"\Z", r"\b", r"\B", "(?<=a)", "(?<![b-])"]
GROUPS = ["({})*", "({})+", "({})?", "({}){{2}}", "(?={})", "(?!{})", "(?i:{})", "(?s:{})"]


def random_pattern(source, depth=3):
    kind = source.random() if depth else 1
    if kind < 0.5:
        form = "{}{}" if kind < 0.38 else "({}|{})"
        return form.format(random_pattern(source, depth - 1), random_pattern(source, depth - 1))
    if kind < 0.8:
        return source.choice(GROUPS).format(random_pattern(source, depth - 1))
    if source.random() < 0.2:
        return source.choice(ANCHORS)
    return source.choice(ATOMS) + source.choice(["", "", "", "*", "+", "{0,12}", "{11,30}"])


def random_texts(source):
    """Short texts, and texts with a run that is near the counts of the patterns."""
    letters = 'abAB1é"\n- '
    for _ in range(30):
        pieces = source.choices(letters, k=source.randrange(5))
        yield "".join(pieces)
        pieces.insert(source.randrange(3), source.choice(letters) * source.choice([11, 12, 13, 30]))
        yield "".join(pieces)


@pytest.mark.parametrize("seed", range(4))
def test_an_expression_agrees_with_python(seed):
    source, served = random.Random(seed), 0
    for _ in range(50):
        pattern = random_pattern(source)
        texts, matches = list(random_texts(source)), re.compile(pattern, re.ASCII).fullmatch
        # Python's ASCII mode has no case for `é`, and it backtracks without end on nested stars.
        if ("é" in pattern and "?i" in pattern) or re.search(r"[*+}].*\)[*+]", pattern):
            continue
        try:
            language = Language(regex_ebnf(pattern))
        except UnenforceableError as error:
            is_too_large = "intricate" in str(error)
            assert is_too_large or not any(map(matches, texts)), pattern
            continue
        served += 1
        for text in texts:
            assert (text in language) == bool(matches(text)), (pattern, text)
    assert served > 25


@pytest.mark.parametrize("is_guarded", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_a_schema_agrees_with_the_validator(seed, is_guarded):
    source, served = random.Random(seed), 0
    for _ in range(40):
        pattern = source.choice(["{}", "^{}$", "^{}$"]).format(random_pattern(source))
        assert for_validator(for_validator(pattern)) == for_validator(pattern)
        keywords = source.choice([{}, *[{"pattern": pattern}] * 4, {"not": {"pattern": pattern}}])
        keywords = keywords | source.choice([{}, {"minLength": source.choice([1, 3, 12, 30])}])
        keywords |= source.choice([{}, {"maxLength": source.choice([0, 2, 12, 31])}])
        texts, is_valid = list(random_texts(source)), validator(keywords).is_valid
        try:
            strings = Strings(keywords, is_guarded=is_guarded)
        except UnenforceableError:
            assert not is_guarded or not any(map(is_valid, texts)), keywords
            continue
        served += 1
        for text in texts + strings.samples(4, 60):
            if is_valid(text):
                assert text in strings or not is_guarded, (keywords, text)
            elif Loose.SCALARS not in strings.loose and text in strings:
                assert strings.loose == Loose.LENGTHS, (keywords, text)
                assert len(text) > keywords["maxLength"], (keywords, text)
                assert "\\" in json.dumps(text), (keywords, text)
    assert served > 15
