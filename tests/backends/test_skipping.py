"""Which calls an engine gets for a reply with forced text."""

import pytest
import xgrammar.testing

from backends.base import Chunk, Generation, Grammar, Sampling, Token
from backends.grammar_compiler import GrammarCompiler
from backends.remote.follower import Follower
from backends.remote.skipping import Skipper, Skipping, can_skip, outline
from gateway.constraints.compiler import choice_ebnf
from schemas.errors import UpstreamError
from tests.support.models import END, byte_vocabulary

PAUSES, CANCELS = Skipping(pauses=True), Skipping(cancels_for=6)
FORM = 'root ::= "a=" [0-9é]+ ", b=" [0-9]+ ", longer=" [0-9]+ "."'


@pytest.fixture(scope="module")
def follow(loader):
    vocabulary = byte_vocabulary()
    compiler = GrammarCompiler(vocabulary, loader.sandbox)

    def start(ebnf, skipping, max_tokens=200, is_seeded=False):
        grammar = Grammar(ebnf)
        generation = Generation(
            [1],
            max_tokens,
            Sampling(is_repeatable=is_seeded),
            stop_tokens=frozenset({END}),
            grammar=grammar,
        )
        skipper = Skipper(outline(grammar, vocabulary), skipping, vocabulary)
        return Follower(generation, vocabulary, compiler.mask(grammar), skipper)

    return start


def chunk(tokens, reason=None, cached=0):
    return Chunk(list(map(Token, tokens)), cached, reason)


def rest(follower):
    return follower.rest(None, has_own_slot=True)


def begun(follower):
    assert follower.start() is None
    return rest(follower)


def accepts(generation, text):
    return xgrammar.testing._is_grammar_accept_string(generation.grammar.ebnf, text)


def test_a_forced_opening_is_left_to_the_engine(follow):
    asked = begun(follow(FORM, PAUSES))
    assert (asked.prompt, asked.grammar.ebnf) == ([1], FORM)


def test_only_a_long_forced_text_is_worth_cancelling_a_call(follow):
    begun(follower := follow(FORM, CANCELS))
    assert not follower.pauses
    follower.read(chunk(b"a=1, b=2"))
    assert not follower.needs_new_call
    assert follower.read(chunk(b", l")) == chunk(b", longer=")
    assert follower.needs_new_call
    asked = rest(follower)
    assert bytes(asked.prompt[1:]) == b"a=1, b=2, longer="
    assert accepts(asked, "3.")
    assert follower.read(chunk(b"3.", cached=9)) == chunk(b"3.", "stop")


def test_an_engine_that_can_pause_does_so_where_forced_text_starts(follow):
    begun(follower := follow(FORM, PAUSES))
    assert follower.pauses == {","}
    assert follower.read(chunk("a=é,".encode(), "stop")) == chunk("a=é, b=".encode())
    assert accepts(rest(follower), "2, longer=3.")
    with pytest.raises(UpstreamError, match="stopped before"):
        follower.read(chunk(b"2", "stop"))


def test_a_reply_pauses_only_where_that_keeps_its_cache_and_its_seed(follow):
    begun(seeded := follow(FORM, PAUSES, is_seeded=True))
    crowded = follow(FORM, PAUSES)
    crowded.rest(None, has_own_slot=False)
    assert not seeded.pauses | crowded.pauses
    for cached, pauses in ((1, {","}), (0, set())):
        begun(follower := follow(FORM, PAUSES))
        for text in (b"a=1,", b"1,"):
            follower.read(chunk(text, "stop", cached))
            rest(follower)
        assert follower.pauses == pauses


def test_pauses_that_skip_nothing_are_given_up(follow):
    follower = follow('root ::= [a,]* "." ", the end" [ab]', PAUSES)
    begun(follower)
    calls = 0
    while follower.pauses:
        assert follower.read(chunk(b"a,", "stop", cached=1)).tokens == chunk(b"a,").tokens
        assert accepts(rest(follower), "a., the endb")
        assert (calls := calls + 1) <= 3


def test_a_grammar_that_is_costly_to_follow_is_handed_back_to_the_engine(follow):
    follower = follow('root ::= x ", the end" [ab]\nx ::= "a" x "b" | "a" x "c" | ""', PAUSES)
    begun(follower)
    while not follower.needs_new_call:
        follower.read(chunk(b"a"))
    depth = len(follower.tokens)
    assert accepts(rest(follower), "b" * depth + ", the enda")
    assert not follower.pauses
    assert follower.read(chunk(b"b" * depth + b", the enda")).finish_reason == "stop"


def test_left_recursion_anywhere_leaves_the_reply_to_the_engine():
    assert outline(Grammar('root ::= [ab] x\nx ::= x "b" | ""'), byte_vocabulary()) is None


def test_forced_text_in_the_middle_keeps_to_max_tokens(follow):
    begun(follower := follow(FORM, PAUSES, 6))
    assert follower.read(chunk(b"a=1,", "stop")) == chunk(b"a=1, b", "length")


def test_a_choice_asks_only_for_the_tokens_that_should_settle_it(follow):
    options = choice_ebnf(["yes please", "not at all", "x", "yz"])
    assert begun(follow(options, Skipping())).max_tokens == 200
    assert begun(follow(choice_ebnf(["é", "è"]), CANCELS)).max_tokens == 200
    assert begun(follower := follow(options, CANCELS)).max_tokens == 2
    assert follower.read(chunk(b"ye", "length")).finish_reason == "stop"


def test_a_choice_goes_on_if_the_model_spells_it_in_more_tokens(follow):
    follower = follow(choice_ebnf(["yesa", "yesb", "x"]), CANCELS)
    assert begun(follower).max_tokens == 2
    assert follower.read(chunk(b"ye", "length")) == chunk(b"yes")
    asked = rest(follower)
    assert accepts(asked, "b")
    assert follower.read(chunk(b"b")) == chunk(b"b", "stop")


@pytest.mark.parametrize(
    "fields",
    [
        {"alternatives": 0},
        {"min_tokens": 1},
        {"sampling": Sampling(presence_penalty=1)},
        {"sampling": Sampling(frequency_penalty=1)},
        {"sampling": Sampling(repetition_penalty=1.1)},
    ],
)
def test_nothing_is_skipped_where_a_new_call_would_lose_something(fields):
    assert can_skip(Generation([1], 5))
    assert not can_skip(Generation([1], 5, **fields))
