"""The parts of the remote backend that do no I/O."""

import pytest
import xgrammar.testing
from hypothesis import given
from hypothesis import strategies as st

from backends.base import Chunk, Generation, Grammar, Token
from backends.grammar_compiler import GrammarCompiler
from backends.remote.follower import Follower
from backends.remote.gbnf import to_gbnf
from backends.remote.routing import Traffic, route
from gateway.constraints.compiler import choice_ebnf
from schemas.errors import UpstreamError
from tests.support.models import END, byte_vocabulary


@pytest.fixture(scope="module")
def follow(loader):
    vocabulary = byte_vocabulary()
    compiler = GrammarCompiler(vocabulary, loader.sandbox)

    def start(ebnf=None, max_tokens=20, **fields):
        grammar = ebnf and Grammar(ebnf)
        generation = Generation([1], max_tokens, stop_tokens=frozenset({END}), **fields)
        follower = Follower(generation, vocabulary, grammar and compiler.mask(grammar))
        follower.rest(None)
        return follower

    return start


def chunk(tokens, reason=None):
    return Chunk(list(map(Token, tokens)), 0, reason)


def test_the_rest_of_a_determined_choice_is_not_waited_for(follow):
    options = choice_ebnf(["no", "not sure", "yes"])
    assert follow(options).read(chunk(b"no")) == chunk(b"no")
    assert follow(options).read(chunk(b"not")) == chunk(b"not sure", "stop")
    assert follow(options, max_tokens=5).read(chunk(b"not")) == chunk(b"not s", "length")
    assert follow(options, alternatives=0).read(chunk(b"not")) == chunk(b"not")


@pytest.mark.parametrize(
    ("rules", "given", "cause"),
    [
        ({"ebnf": "root ::= [ab] [ab]"}, chunk(b"ac"), "did not enforce"),
        ({"ebnf": "root ::= [ab] [ab]"}, chunk([97, END]), "did not enforce"),
        ({"ebnf": "root ::= [ab] [ab]"}, chunk(b"a", "stop"), "stopped before"),
        ({"banned_tokens": frozenset({97})}, chunk(b"a"), "told not to"),
        ({"min_tokens": 1}, chunk([END]), "told not to"),
        ({}, chunk([9999]), "doesn't have"),
        ({}, chunk([], "stop"), "stopped before"),
    ],
)
def test_an_engine_that_breaks_a_rule_is_caught(follow, rules, given, cause):
    with pytest.raises(UpstreamError, match=cause):
        follow(**rules).read(given)


@given(st.lists(st.lists(st.sampled_from([97, 98, END]), min_size=1, max_size=4), min_size=6))
def test_a_reply_ends_at_its_own_stop_or_limit_wherever_the_engine_stops(follow, calls):
    follower, reply = follow(max_tokens=6), []
    for tokens in calls:
        asked = follower.rest(None)
        assert (asked.prompt, asked.max_tokens) == ([1, *reply], 6 - len(reply))
        kept = follower.read(chunk(tokens, "stop"))
        reply += [token.id for token in kept.tokens]
        if kept.finish_reason:
            break
    written = [token for tokens in calls for token in tokens][:6]
    assert reply == (written[: written.index(END) + 1] if END in written else written)
    assert kept.finish_reason == ("stop" if END in written else "length")


@given(st.lists(st.text(st.characters(min_codepoint=1, codec="utf-8"), min_size=1), min_size=1))
def test_gbnf_keeps_any_text_and_uses_only_escapes_that_llama_cpp_knows(options):
    gbnf = to_gbnf(choice_ebnf([*options, '\b"\\#']))
    assert gbnf.count("\\") == gbnf.count("\\u")
    assert len(gbnf.split("\n")) == 3
    grammar = xgrammar.Grammar.from_ebnf(gbnf)
    assert all(xgrammar.testing._is_grammar_accept_string(grammar, each) for each in options)


def test_gbnf_drops_only_bounds_that_llama_cpp_refuses():
    assert to_gbnf('root ::= "a"{2, 5} "b"{2,9000}').split()[-3:] == ['"a"{2,', "5}", '"b"{2,}']


def test_a_cached_prompt_is_worth_some_load_and_a_reply_stays_put():
    warm, cold, way = Traffic(), Traffic(), route(range(200), reply=1)
    warm.record(way)

    def prefers_warm(running, way, resumes=False):
        warm.running = running
        return warm.cost(way, resumes=resumes) < cold.cost(way, resumes=resumes)

    assert prefers_warm(1, route(range(260)))
    assert not prefers_warm(5, route(range(260)))
    assert not prefers_warm(1, route(range(200), scope="another"))
    assert prefers_warm(50, way, resumes=True)
    assert not prefers_warm(50, route(range(200), reply=2), resumes=True)
