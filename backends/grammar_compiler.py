"""Compiles grammars for one vocabulary: in the sandbox, behind a cache."""

import threading
from functools import lru_cache

import numpy as np
import xgrammar
from cachetools import LRUCache, cached

from backends.base import Grammar
from backends.grammar_checks import check_grammar
from backends.grammar_mask import GrammarMask, TokenIndex
from backends.sandbox import Sandbox
from backends.tickets import current_ticket
from backends.vocabulary import Vocabulary
from schemas.errors import InvalidRequestError

_CACHE_BYTES = 128 * 2**20
_MAX_COMPILED_BYTES = 64 * 2**20


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._index = TokenIndex(vocabulary)
        self._can_stop = bool(vocabulary.stop_tokens)
        # xgrammar never offers a token with no text, so control tokens can't spell a literal.
        self._tokenizer = xgrammar.TokenizerInfo(
            [vocabulary.text(token) for token in range(len(vocabulary))],
            stop_token_ids=sorted(vocabulary.stop_tokens) or None,
        )
        self._tokenizer_json = self._tokenizer.serialize_json()
        cache: LRUCache[object, tuple[xgrammar.CompiledGrammar, int]] = LRUCache(
            _CACHE_BYTES, getsizeof=lambda entry: entry[1]
        )
        # The condition makes requests for one new grammar wait for a single compilation.
        self._cached = cached(cache, condition=threading.Condition())(self._compile)

    def mask(self, grammar: Grammar) -> GrammarMask:
        """One at the grammar's start. It blocks."""
        if not self._can_stop:
            raise InvalidRequestError("This model has no stop token to end a constrained reply.")
        return GrammarMask(self._cached(grammar.ebnf)[0], self._index)

    def _compile(self, ebnf: str) -> tuple[xgrammar.CompiledGrammar, int]:
        source = ebnf, self._tokenizer_json, current_ticket().tenant
        serialised = self._sandbox.call(_compile_in_sandbox, *source)
        compiled = xgrammar.CompiledGrammar.deserialize_json(serialised, self._tokenizer)
        return compiled, compiled.memory_size_bytes + len(ebnf)


@lru_cache(maxsize=8)
def _compiler(tokenizer_json: str, _tenant: str) -> tuple[xgrammar.GrammarCompiler, int]:
    """It caches single rules, whose hits would show one key what another has asked for."""
    tokenizer = xgrammar.TokenizerInfo.deserialize_json(tokenizer_json)
    compiler = xgrammar.GrammarCompiler(tokenizer, max_threads=1, cache_limit_bytes=32 * 2**20)
    return compiler, tokenizer.vocab_size


def _compile_in_sandbox(ebnf: str, tokenizer_json: str, tenant: str) -> str:
    check_grammar(ebnf)
    compiler, vocabulary_size = _compiler(tokenizer_json, tenant)
    try:
        compiled = compiler.compile_grammar(ebnf)
        # A grammar whose very first mask takes too long is stopped here, not on the engine.
        bits = np.empty(xgrammar.get_bitmask_shape(1, vocabulary_size), np.int32)
        xgrammar.GrammarMatcher(compiled).fill_next_token_bitmask(bits)
        if compiled.memory_size_bytes <= _MAX_COMPILED_BYTES:
            return compiled.serialize_json()
    except RuntimeError as error:  # How xgrammar reports that memory ran out.
        raise MemoryError from error
    raise MemoryError
