"""A language model as the gateway sees it."""

import logging
from dataclasses import dataclass

from transformers import GenerationConfig, PreTrainedTokenizerBase

from backends.base import LanguageBackend, Sampling
from backends.vocabulary import Vocabulary
from gateway.chat.prompt import Prompter, read_turn_format

logger = logging.getLogger(__name__)

_UNREAD_SETTINGS = ("bad_words_ids", "max_new_tokens", "no_repeat_ngram_size", "suppress_tokens")


@dataclass(frozen=True)
class LanguageModel:
    backend: LanguageBackend
    prompter: Prompter
    vocabulary: Vocabulary
    defaults: Sampling


def default_sampling(config: GenerationConfig) -> Sampling:
    if unread := [name for name in _UNREAD_SETTINGS if getattr(config, name, None)]:
        logger.warning("Not applied from the generation config: %s", ", ".join(unread))
    temperature = 1.0 if config.temperature is None else config.temperature
    return Sampling(
        temperature=0.0 if config.do_sample is False else temperature,
        top_k=config.top_k,
        top_p=config.top_p or 1.0,
        min_p=config.min_p or 0.0,
        repetition_penalty=config.repetition_penalty or 1.0,
    )


def stop_tokens(config: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Checkpoints often name their end-of-turn token in only one of these three places."""
    stated = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    candidates = [*stated, tokenizer.eos_token_id, read_turn_format(tokenizer)[1]]
    return frozenset(token for token in candidates if token is not None)
