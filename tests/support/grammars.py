"""Tries grammars with no model: a vocabulary of single bytes, and random walks through it."""

import random

import numpy as np
import xgrammar

from gateway.constraints.ebnf import Rules
from gateway.constraints.json_grammar import schema_rule
from gateway.constraints.validation import validator

STOP = 256
_compiler = xgrammar.GrammarCompiler(
    xgrammar.TokenizerInfo([bytes([byte]) for byte in range(256)] + [b""], stop_token_ids=[STOP]),
    max_threads=1,
    cache_enabled=False,
)
# Favoured, so that walks end, and so that they try the escapes.
_FAVOURITES = [*b'"]},\\', STOP]


def schema_ebnf(schema):
    """The grammar for a reply that no guard reads, which spells only valid values."""
    rules = Rules()
    validator(schema)
    return rules.text(schema_rule(rules, schema))


class Language:
    def __init__(self, ebnf):
        self._grammar = _compiler.compile_grammar(ebnf)

    def __contains__(self, text):
        matcher = xgrammar.GrammarMatcher(self._grammar)
        return matcher.accept_string(text.encode()) and matcher.accept_token(STOP)

    def samples(self, count, max_bytes=3000):
        """The walks that ended. A walk that gets stuck is a fault."""
        walks = (self._walk(random.Random(seed), max_bytes) for seed in range(count))
        return [text for text in walks if text is not None]

    def _walk(self, source, max_bytes):
        matcher, bits = xgrammar.GrammarMatcher(self._grammar), np.empty((1, 9), np.int32)
        data = bytearray()
        while len(data) < max_bytes:
            matcher.fill_next_token_bitmask(bits)
            allowed = np.unpackbits(bits.view(np.uint8), bitorder="little")[: STOP + 1]
            favourites = [token for token in _FAVOURITES if allowed[token]]
            pool = favourites if favourites and source.random() < 0.3 else allowed.nonzero()[0]
            if (token := int(source.choice(pool))) == STOP:
                return data.decode()
            assert matcher.accept_token(token)
            data.append(token)
        return None
