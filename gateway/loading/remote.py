"""Models that run on upstreams. For an engine, only the tokenizer and config are fetched."""

import logging

from backends.checkpoint import Checkpoint, loading, open_checkpoint
from backends.remote.loading import RemoteLoader, expect_model
from backends.remote.pool import Pool
from backends.sandbox import Sandbox
from gateway.loading.language import chat_model, with_readouts
from gateway.loading.retrieval import load_remote_reranker
from gateway.loading.tokenizers import tokenizer_for
from gateway.registry import Loaded
from schemas.config import ModelSettings
from schemas.errors import SetupError

logger = logging.getLogger(__name__)


def remote_checkpoint(pool: Pool, options: ModelSettings) -> Checkpoint | None:
    """None for a model that can only be relayed."""
    if "openai" in (pool.kind, options.upstream_kind):
        return None
    try:
        with loading(options.model):
            checkpoint = open_checkpoint(
                options.model,
                as_reranker=options.as_reranker,
                trusts_code=options.trust_remote_code,
                runs=False,
            )
    except SetupError as error:
        if pool.kind or options.upstream_kind != "auto":
            raise SetupError(
                f"{error}. MODEL must be the upstream's checkpoint, for its tokenizer. To do "
                "without, set upstream_kind to openai."
            ) from error
        logger.warning("%s. It will be relayed once its upstream is up.", error)
        return None
    if checkpoint.kind == "decision model" or checkpoint.kalm:
        raise SetupError(f"Can't load {options.model}: this kind of model runs only locally")
    if checkpoint.kind != "embedding model":
        return checkpoint
    with loading(options.model):
        expect_model(pool, checkpoint, tokenizer_for(checkpoint, options))
    return None


def load_remote(
    checkpoint: Checkpoint, options: ModelSettings, pool: Pool, sandbox: Sandbox
) -> Loaded:
    loader = RemoteLoader(pool, options.max_model_len, sandbox, jumps_forward=options.jump_forward)
    if checkpoint.kind == "reranker":
        return load_remote_reranker(checkpoint, options, loader)
    tokenizer = tokenizer_for(checkpoint, options)
    model = chat_model(
        tokenizer,
        checkpoint.generation_config(),
        checkpoint.vocabulary_size,
        lambda vocabulary: loader.language_model(checkpoint, tokenizer, vocabulary),
        options,
        sandbox,
    )
    return with_readouts(model)
