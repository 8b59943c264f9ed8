"""Token masks from xgrammar."""

import asyncio

import numpy as np
import torch
import xgrammar
from torch import Tensor

from backends.base import Grammar
from backends.vocabulary import Vocabulary
from schemas.errors import BackendError, InvalidRequestError, first_line

_CACHE_BYTES = 128 * 2**20


class GrammarMask:
    """Where one reply stands in its grammar, and the tokens that may come next."""

    def __init__(self, grammar: xgrammar.CompiledGrammar, stop_bits: np.ndarray) -> None:
        self._matcher = xgrammar.GrammarMatcher(grammar)
        self._stop_bits = stop_bits
        self._bits = np.empty_like(stop_bits)
        self._matcher.fill_next_token_bitmask(self._bits)

    @property
    def is_dead_end(self) -> bool:
        return not self._bits.any()

    @property
    def is_finished(self) -> bool:
        """Nothing but a stop token can follow, so there is no need to ask the model."""
        return np.array_equal(self._bits, self._stop_bits)

    def apply(self, logits: Tensor) -> None:
        bits = torch.from_numpy(self._bits).to(logits.device)
        xgrammar.apply_token_bitmask_inplace(logits.unsqueeze(0), bits, vocab_size=len(logits))

    def accept(self, token: int) -> None:
        if not self._matcher.accept_token(token):
            raise BackendError("The sampled token breaks the grammar.")
        self._matcher.fill_next_token_bitmask(self._bits)


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._stop_tokens = sorted(vocabulary.stop_tokens)
        # xgrammar never offers a token with no text, so control tokens can't spell a literal.
        tokenizer = xgrammar.TokenizerInfo(
            [vocabulary.text(token) for token in range(len(vocabulary))],
            stop_token_ids=self._stop_tokens or None,
        )
        self._compiler = xgrammar.GrammarCompiler(
            tokenizer, max_threads=1, cache_limit_bytes=_CACHE_BYTES
        )
        is_stop = np.zeros(-(-len(vocabulary) // 32) * 32, np.bool_)
        is_stop[self._stop_tokens] = True
        self._stop_bits = np.packbits(is_stop, bitorder="little").view(np.int32)[None]

    async def start(self, grammar: Grammar) -> GrammarMask:
        if not self._stop_tokens:
            raise InvalidRequestError("This model has no stop token to end a constrained reply.")
        # Compiling releases the GIL, so it holds up neither the event loop nor the engine.
        return await asyncio.to_thread(self._start, grammar)

    def _start(self, grammar: Grammar) -> GrammarMask:
        try:
            compiled = self._compiler.compile_grammar(grammar.ebnf)
        except RuntimeError as error:
            raise InvalidRequestError(f"The grammar is invalid: {first_line(error)}") from error
        return GrammarMask(compiled, self._stop_bits)
