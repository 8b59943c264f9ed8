"""The grammar of a reply's rest, against xgrammar's reading of the whole."""

import numpy as np
import pytest
import xgrammar
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.ebnf import UnsupportedGrammarError, parse_rules
from backends.remainder import Remainder, Rules
from backends.remote.gbnf import to_gbnf
from gateway.bench.workloads import EVENT_SCHEMA
from gateway.constraints.compiler import choice_ebnf, regex_ebnf
from tests.support.grammars import schema_ebnf

ALPHABET = [*map(chr, range(32, 127)), "\n", "\t", "é", "🦩"]
END = len(ALPHABET)
COMPILER = xgrammar.GrammarCompiler(
    xgrammar.TokenizerInfo([*ALPHABET, ""], stop_token_ids=[END]), max_threads=1
)
TREE = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[a-c]{2}é$"},
        "size": {"type": "number", "minimum": -1.5},
        "children": {"type": "array", "items": {"$ref": "#"}, "maxItems": 3},
    },
    "required": ["children"],
}
GRAMMARS = [
    schema_ebnf(EVENT_SCHEMA),
    schema_ebnf(TREE),
    schema_ebnf({}),
    choice_ebnf(["no", "not sure", "🦩\n", '"\\']),
    regex_ebnf(r"(ab|a)+[^b-y]{2,3}(é|)\d{2,}"),
    'root ::= "(" root ")" root | "" # a comment\n',
    r'root ::= "ab"{2} [-a] [a-] [\^\]\-] x.y-z{0} x.y-z{ 1 , 2 } "\x41 \u00e9\t"'
    '\nx.y-z ::= ("c"? | [^ -y])* "d"',
]


def remainder(ebnf, text=""):
    rest = Remainder(Rules(parse_rules(ebnf)))
    rest.read(text)
    return rest


def matcher(ebnf):
    return xgrammar.GrammarMatcher(COMPILER.compile_grammar(ebnf))


def allowed(matcher):
    bits = np.empty(xgrammar.get_bitmask_shape(1, END + 1), np.int32)
    matcher.fill_next_token_bitmask(bits)
    return np.flatnonzero(np.unpackbits(bits.view(np.uint8), bitorder="little")[: END + 1]).tolist()


@pytest.mark.parametrize("ebnf", GRAMMARS, ids=range(len(GRAMMARS)))
@settings(max_examples=40, deadline=None)
@given(st.integers(0, 120), st.randoms(use_true_random=True))
def test_a_remainder_allows_just_what_the_whole_grammar_still_does(ebnf, cut, source):
    whole, rest, tails = matcher(ebnf), remainder(ebnf), []
    for at in range(cut + 60):
        options = allowed(whole)
        if at == cut or (at < cut and options == [END]):
            assert whole.find_jump_forward_string().startswith(rest.forced(8))
            tails = [matcher(rest.ebnf()), matcher(to_gbnf(rest.ebnf()))]
        assert all(allowed(tail) == options for tail in tails)
        if options == [END]:
            break
        token = source.choice([each for each in options if each != END])
        assert all(each.accept_token(token) for each in (whole, *tails))
        rest.read(ALPHABET[token])


def test_forced_text_ends_at_a_choice_or_where_the_reply_may_end():
    assert remainder('root ::= "a" "bc" ("de" | "df")').forced(9) == "abcd"
    assert remainder('root ::= "abc" "d"?', "a").forced(9) == "bc"
    assert remainder('root ::= "abc"').forced(2) == "ab"
    assert remainder(regex_ebnf("a-b[^c]d")).forced(9) == "a-b"


@pytest.mark.parametrize(
    ("ebnf", "text"),
    [
        ('root ::= root "a" | "b"', ""),
        ('root ::= "a" (="b")', ""),
        (r'root ::= "\x41b"', ""),
        (r'root ::= "a\u0000"', ""),
        (r"root ::= [\d]", ""),
        ("root ::= [a-c-e]", ""),
        ('root ::= ("a" "b"){0,2000}', ""),
        ('root ::= "a" root "b" | "a" root "c" | ""', "a" * 30),
        ('root ::= "a"', "b"),
    ],
)
def test_what_it_cant_follow_exactly_is_left_to_the_engine(ebnf, text):
    with pytest.raises(UnsupportedGrammarError):
        remainder(ebnf, text)
