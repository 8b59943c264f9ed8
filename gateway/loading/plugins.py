"""A language model from a plug-in."""

from transformers import GenerationConfig, PreTrainedTokenizerFast

from backends.base import LanguageBackend
from backends.local.loading import LocalLoader
from backends.local.plugins import around_logits, make_plugin
from backends.vocabulary import Vocabulary
from gateway.loading.language import chat_model, with_readouts
from gateway.loading.tokenizers import template_text
from gateway.registry import Loaded
from schemas.config import ModelSettings
from schemas.errors import SetupError


def load_plugin(name: str, options: ModelSettings, loader: LocalLoader) -> Loaded:
    worker = loader.worker(options.device)
    plugin = make_plugin(name, options, worker)
    if plugin.tokenizer.token_to_id(plugin.end_token) is None:
        raise SetupError(f"its tokenizer has no end_token {plugin.end_token}")
    if (length := options.max_model_len or plugin.context_length) > plugin.context_length:
        raise SetupError(f"max_model_len is more than its {plugin.context_length} tokens")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=plugin.tokenizer, eos_token=plugin.end_token
    )
    given = options.chat_template
    tokenizer.chat_template = template_text(given) if given else plugin.chat_template

    def backend(vocabulary: Vocabulary) -> LanguageBackend:
        if plugin.backend and not plugin.logits:
            if plugin.backend.context_length != length:
                raise SetupError(f"its backend's context_length is not {length}")
            return plugin.backend
        if plugin.backend or not plugin.logits:
            raise SetupError("a Plugin needs either logits or a backend")
        engine = around_logits(plugin.logits, length, vocabulary, worker, loader.sandbox)
        engine.jumps_forward = options.jump_forward
        return engine

    size = plugin.vocabulary_size or len(tokenizer)
    model = chat_model(tokenizer, GenerationConfig(), size, backend, options, loader.sandbox)
    return with_readouts(model)
