import numpy as np
import pytest

from backends.base import Grammar
from backends.grammar_compiler import GrammarCompiler
from backends.healing import Prefixes
from gateway.constraints.compiler import guarded_ebnf
from tests.gateway.conftest import tokenizer as tokenizer
from tests.support.scripted import vocabulary_of


@pytest.fixture(scope="module")
def vocabulary(tokenizer):
    return vocabulary_of(tokenizer)


@pytest.fixture(scope="module")
def compiler(vocabulary, loader):
    return GrammarCompiler(vocabulary, loader.sandbox)


def within(value):
    return guarded_ebnf({"properties": {"a": value}, "required": ["a"]})[0]


@pytest.mark.parametrize(
    ("ebnf", "before", "wanted", "taken"),
    [
        (guarded_ebnf({"type": "object"})[0], "", b"{", b'{"'),
        (within({"items": {"type": "string"}}), '{"a":', b" [", b' ["'),
        (within({"items": {"type": "object"}}), '{"a":', b" [", b" [{"),
        (within({"items": {"type": "integer"}}), '{"a":', b" [", b" ["),
        (within({"items": {"type": "integer"}}), '{"a":', b' ["', b" ["),
        (within({"items": {"type": "array"}}), '{"a":', b" [", b" [["),
        (within({"type": "string"}), '{"a": "x', b" {", b" {"),
        (r'root ::= "{" "\n"? "\"a\"}"', "", b"{", b"{"),
    ],
    ids=[
        "object",
        "strings",
        "objects",
        "numbers",
        "quoted",
        "arrays",
        "in a string",
        "a line break may follow",
    ],
)
def test_a_bare_bracket_is_only_drawn_where_it_is_needed(
    vocabulary, compiler, ebnf, before, wanted, taken
):
    mask = compiler.mask(Grammar(ebnf))
    mask.use_for_drawing()
    for token in vocabulary.spell(before) if before else ():
        mask.accept(token)
    logits = np.full(len(vocabulary), -50, np.float32)
    logits[vocabulary.ids[wanted]] = 0
    mask.prefixes.heal(logits, mask.bits)
    best = max(filter(mask.allows, range(len(vocabulary))), key=logits.__getitem__)
    assert vocabulary.text(best) == taken


def test_every_chain_of_prefixes_ends(vocabulary):
    links = Prefixes.of(vocabulary).links.ravel()
    tokens = np.arange(len(links))
    for _ in range(100):
        tokens = links[tokens[tokens >= 0]]
    assert not len(tokens)
