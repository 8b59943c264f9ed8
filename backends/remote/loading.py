"""From a checkpoint's small files to a backend on a pool of engines."""

import asyncio
import logging
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from transformers import PreTrainedTokenizerBase

from backends.checkpoint import Checkpoint
from backends.remote.discovery import Card
from backends.remote.language import RemoteLanguageModel
from backends.remote.link import KeyRefusedError, Link
from backends.remote.model import adapter
from backends.remote.pool import Pool
from backends.remote.reranking import RemoteClassifier
from backends.sandbox import Sandbox
from backends.vocabulary import Vocabulary
from schemas.config import ModelSettings
from schemas.errors import InvalidRequestError, SetupError

logger = logging.getLogger(__name__)

_SAMPLED_TOKENS = 128


def open_pool(settings: ModelSettings, *, has_tenants: bool) -> Pool:
    key = None
    if variable := settings.upstream_key_env:
        # The name is not repeated: it may be the key itself, given by mistake.
        if not (key := os.environ.get(variable, "").strip()):
            raise SetupError("the variable that upstream_key_env names is not set")
        if not re.fullmatch(r"[!-~]+", key):
            raise SetupError(f"{variable} has a character that a key can't have")
    pool = Pool(settings, key, has_tenants=has_tenants)
    _meet(pool)
    return pool


def _meet(pool: Pool) -> None:
    """An upstream that is down may come later. One that answers, and is wrong, stops the start."""
    # On a thread, since a command may load its models from within an event loop.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, pool.meet()).result()
    for replica in pool.replicas:
        if isinstance(replica.fault, SetupError | KeyRefusedError):
            raise SetupError(f"{replica.link.url}: {replica.fault}")


class RemoteLoader:
    def __init__(
        self, pool: Pool, max_model_len: int | None, sandbox: Sandbox, *, jumps_forward: bool
    ) -> None:
        self._pool = pool
        self._jumps_forward = jumps_forward
        self._limit = max_model_len
        self._sandbox = sandbox

    def language_model(
        self, checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary
    ) -> RemoteLanguageModel:
        added = sorted(token for token in tokenizer.added_tokens_decoder if token < len(vocabulary))
        markers = sorted({*vocabulary.stop_tokens, *added[:_SAMPLED_TOKENS]})
        expect_model(self._pool, checkpoint, tokenizer, markers)
        if self._pool.kind == "sglang":
            _warn_of_unknown_ends(checkpoint, vocabulary)
        length = checkpoint.context_length
        return RemoteLanguageModel(
            self._pool,
            length,
            self._limit,
            vocabulary,
            self._sandbox,
            jumps_forward=self._jumps_forward,
        )

    def cross_encoder(
        self, checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase
    ) -> RemoteClassifier:
        if checkpoint.chain.modules or checkpoint.config.num_labels != 1:
            raise SetupError("only a plain classifier with one label can run on an upstream")
        expect_model(self._pool, checkpoint, tokenizer)
        longest = checkpoint.context_length
        length = min(longest, self._limit or checkpoint.stated_length or longest)
        return RemoteClassifier(self._pool, length, tokenizer)


def _warn_of_unknown_ends(checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
    """SGLang ends a grammar only on the tokens that the checkpoint's two configs name."""
    known: set[int] = set()
    for config in (checkpoint.config.get_text_config(), checkpoint.generation_config()):
        stated = getattr(config, "eos_token_id", None)
        known.update(stated if isinstance(stated, list) else [stated] if stated is not None else [])
    if known and (unknown := sorted(vocabulary.stop_tokens - known)):
        logger.warning(
            "SGLang won't let %s end a constrained reply with %s, so one with an open end may run "
            "on. Add %s to eos_token_id in its generation_config.json.",
            checkpoint.source,
            vocabulary.decode(unknown),
            unknown,
        )


def expect_model(
    pool: Pool,
    checkpoint: Checkpoint,
    tokenizer: PreTrainedTokenizerBase,
    markers: Sequence[int] = (),
) -> None:
    """Has each engine, whenever it comes up, spell tokens from all over the vocabulary."""
    pieces = tokenizer.get_vocab().items()
    words = sorted(token for text, token in pieces if re.fullmatch("[Ġ▁]?[A-Za-z]+", text))
    sample = [*words[:: max(1, len(words) // _SAMPLED_TOKENS)], *words[-1:], *markers]
    expected = _letters(str(tokenizer.decode(sample)))
    reranks = checkpoint.kind == "reranker" and not checkpoint.answers_in_words

    async def verify(link: Link, card: Card) -> None:
        engine = adapter(link, card)
        try:
            spelled = await engine.detokenize(sample)
        except InvalidRequestError:  # It has no such token.
            spelled = ""
        if _letters(spelled) != expected:
            raise SetupError(f"its {card.model} has another tokenizer than {checkpoint.source}")
        engine.check_model(checkpoint.config, reranks=reranks)

    pool.verify = verify
    if pool.kind:
        _meet(pool)


def _letters(text: str) -> str:
    """Engines differ in the spaces that they put between tokens."""
    return re.sub(r"[\W_]", "", text)
