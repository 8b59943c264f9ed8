"""Rerankers of each family, and embedding models."""

import logging

from tokenizers import normalizers
from transformers import PreTrainedTokenizerBase

from backends.checkpoint import Checkpoint
from backends.local.loading import LocalLoader
from backends.remote.loading import RemoteLoader
from backends.vocabulary import check_tokenizer_fits, read_vocabulary
from gateway.decisions.readouts.relevance import Relevance
from gateway.embeddings import Embedder
from gateway.loading.tokenizers import tokenizer_for
from gateway.registry import Loaded
from gateway.rerank import formats
from gateway.rerank.families import Causal, Classifier, Family, Kalm
from gateway.rerank.frames import Framer, PairFramer, TemplateFramer
from gateway.rerank.service import Reranker
from schemas.config import ModelOptions
from schemas.errors import SetupError

logger = logging.getLogger(__name__)


def load_reranker(checkpoint: Checkpoint, options: ModelOptions, loader: LocalLoader) -> Loaded:
    tokenizer = _tokenizer(checkpoint, options)
    load = _kalm if checkpoint.kalm else _causal if checkpoint.answers_in_words else _classifier
    model = Reranker(load(checkpoint, tokenizer, options, loader))
    return model, {"reranker": Relevance(model)}


def load_remote_reranker(
    checkpoint: Checkpoint, options: ModelOptions, loader: RemoteLoader
) -> Loaded:
    tokenizer = _tokenizer(checkpoint, options)
    framer = _framer(checkpoint, tokenizer, options)
    if checkpoint.answers_in_words:
        no, yes = _scored_answers(checkpoint, tokenizer)
        if no is None:
            raise SetupError("its margin is a bare logit, which no upstream reports")
        vocabulary = read_vocabulary(tokenizer, checkpoint.vocabulary_size, frozenset())
        backend = loader.language_model(checkpoint, tokenizer, vocabulary)
        model = Reranker(Causal(backend, framer, (no, yes)))
    elif isinstance(framer, PairFramer):
        model = Reranker(Classifier(loader.cross_encoder(checkpoint, tokenizer), framer))
    else:
        raise SetupError("a classifier with a chat template runs only locally")
    return model, {"reranker": Relevance(model)}


def load_embedder(checkpoint: Checkpoint, options: ModelOptions, loader: LocalLoader) -> Loaded:
    _refuse(options, "chat_template", "cache_tokens")
    if checkpoint.chain.reading.takes_messages:
        raise SetupError("embedding through a chat template is not supported")
    tokenizer = _tokenizer(checkpoint, options)
    return Embedder(
        loader.embedder(checkpoint, options), PairFramer(tokenizer), checkpoint.chain
    ), {}


def _tokenizer(checkpoint: Checkpoint, options: ModelOptions) -> PreTrainedTokenizerBase:
    tokenizer = tokenizer_for(checkpoint, options)
    check_tokenizer_fits(tokenizer, checkpoint.vocabulary_size)
    if checkpoint.chain.reading.lowers_case and tokenizer.is_fast:
        # As a normaliser, it reaches prompts and templates too, and spares their control tokens.
        inner = tokenizer.backend_tokenizer
        others = [] if inner.normalizer is None else [inner.normalizer]
        inner.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
    return tokenizer


def _classifier(
    checkpoint: Checkpoint,
    tokenizer: PreTrainedTokenizerBase,
    options: ModelOptions,
    loader: LocalLoader,
) -> Family:
    _refuse(options, "cache_tokens")
    framer = _framer(checkpoint, tokenizer, options)
    return Classifier(loader.cross_encoder(checkpoint, options), framer)


def _causal(
    checkpoint: Checkpoint,
    tokenizer: PreTrainedTokenizerBase,
    options: ModelOptions,
    loader: LocalLoader,
) -> Family:
    framer = _framer(checkpoint, tokenizer, options)
    answers = _scored_answers(checkpoint, tokenizer)
    vocabulary = read_vocabulary(tokenizer, checkpoint.vocabulary_size, frozenset())
    return Causal(
        loader.language_model(checkpoint, vocabulary, options, answers=answers), framer, (0, 1)
    )


def _kalm(
    checkpoint: Checkpoint,
    tokenizer: PreTrainedTokenizerBase,
    options: ModelOptions,
    loader: LocalLoader,
) -> Family:
    _refuse(options, "chat_template")
    kalm = checkpoint.kalm
    assert kalm is not None
    judge = {"judge": kalm.system_instruction or formats.JUDGE}
    return Kalm(
        loader.kalm(checkpoint, options, _answers(tokenizer)),
        TemplateFramer(tokenizer, formats.KALM_ENCODER),
        TemplateFramer(tokenizer, formats.KALM_DECODER, formats.KALM_INSTRUCTION, judge),
        kalm.query_max_length,
        kalm.document_max_length,
        options.encoder_chunk_size or kalm.encoder_chunk_size or 1,
    )


def _framer(
    checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase, options: ModelOptions
) -> Framer:
    chain = checkpoint.chain
    if not (options.chat_template or chain.reading.takes_messages):
        if not checkpoint.guesses_prompt:
            return PairFramer(tokenizer, chain.default_prompt)
        # Qwen's first release has a template for chat, which the reranker was not trained on.
        if "<|im_start|>" not in tokenizer.get_added_vocab():
            raise SetupError("its prompt is not known; give one with --chat-template")
        logger.warning(
            "%s states no reranking prompt, so it gets Qwen3-Reranker's. --chat-template sets one",
            checkpoint.source,
        )
        return TemplateFramer(
            tokenizer, formats.QWEN, formats.QWEN_INSTRUCTION, {"judge": formats.JUDGE}
        )
    template = tokenizer.get_chat_template()
    framer = TemplateFramer(
        tokenizer, template, chain.default_prompt, chain.reading.template_options
    )
    if not framer.shows >= {"query", "document"}:
        raise SetupError("its chat template must show the roles `query` and `document`")
    return framer


def _scored_answers(
    checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase
) -> tuple[int | None, int]:
    if scorer := checkpoint.chain.find("LogitScore"):
        return scorer.config.get("false_token_id"), scorer.config["true_token_id"]
    return _answers(tokenizer)


def _answers(tokenizer: PreTrainedTokenizerBase) -> tuple[int, int]:
    no, yes = (tokenizer.encode(word, add_special_tokens=False) for word in ("no", "yes"))
    if len(no) != 1 or len(yes) != 1:
        raise SetupError("its tokenizer has no single tokens for `yes` and `no`")
    return no[0], yes[0]


def _refuse(options: ModelOptions, *names: str) -> None:
    for name in names:
        if getattr(options, name):
            raise SetupError(f"this kind of model takes no {name}")
