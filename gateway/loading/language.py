"""Language models, and models that were trained for decisions."""

from collections.abc import Callable

from transformers import GenerationConfig, PreTrainedTokenizerBase

from backends.base import LanguageBackend
from backends.checkpoint import Checkpoint
from backends.decision_layouts import trained_head
from backends.local.language import LocalLanguageModel
from backends.local.loading import LocalLoader
from backends.local.parity import attempt
from backends.sandbox import Sandbox
from backends.vision import VisionProcessor, stock_processor
from backends.vocabulary import Vocabulary, read_vocabulary
from gateway.chat.model import LanguageModel, assemble, default_sampling, stop_tokens
from gateway.chat.template import read_template, taking_strings
from gateway.decisions.readouts.head import Head
from gateway.decisions.readouts.letters import Letters
from gateway.decisions.readouts.likelihood import Likelihood
from gateway.decisions.readouts.pipeline import Pipeline
from gateway.loading.tokenizers import tokenizer_for
from gateway.registry import DecisionModel, Loaded
from schemas.config import ModelOptions
from schemas.errors import SetupError


def load_chat_model(checkpoint: Checkpoint, options: ModelOptions, loader: LocalLoader) -> Loaded:
    return with_readouts(_language_model(checkpoint, options, loader))


def with_readouts(model: LanguageModel) -> Loaded:
    return model, {"likelihood": Likelihood(model), "letters": Letters(model)}


def load_decision_model(
    checkpoint: Checkpoint, options: ModelOptions, loader: LocalLoader
) -> Loaded:
    if head := trained_head(checkpoint.folder):
        model = _language_model(checkpoint, options, loader)
        return DecisionModel(model.backend), {"head": Head(model, head)}
    tokenizer = tokenizer_for(checkpoint, options)
    processor = stock_processor(checkpoint, tokenizer)
    backend = loader.decision_pipeline(checkpoint, processor or tokenizer, options)
    return DecisionModel(backend), {"head": Pipeline(backend, takes_images=processor is not None)}


def _language_model(
    checkpoint: Checkpoint, options: ModelOptions, loader: LocalLoader
) -> LanguageModel:
    tokenizer = tokenizer_for(checkpoint, options)
    if processor := stock_processor(checkpoint, tokenizer):
        tokenizer.chat_template = tokenizer.chat_template or processor.chat_template
    vision, samples = None, []
    if processor:
        with attempt("Taking no images"):
            template = taking_strings(tokenizer, tokenizer.get_chat_template())
            vision = VisionProcessor(processor, template, checkpoint)
            samples = vision.samples()
    return chat_model(
        tokenizer,
        checkpoint.generation_config(),
        checkpoint.vocabulary_size,
        lambda vocabulary: loader.language_model(checkpoint, vocabulary, options, samples),
        options,
        loader.sandbox,
        vision,
    )


def chat_model(
    tokenizer: PreTrainedTokenizerBase,
    generation: GenerationConfig,
    vocabulary_size: int,
    start_backend: Callable[[Vocabulary], LanguageBackend],
    options: ModelOptions,
    sandbox: Sandbox,
    vision: VisionProcessor | None = None,
) -> LanguageModel:
    """The same for every backend."""
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = taking_strings(tokenizer, tokenizer.chat_template)
    start, end = options.reasoning_start, options.reasoning_end
    if bool(start) != bool(end):
        raise SetupError("reasoning_start and reasoning_end must be set together")
    template = read_template(tokenizer, (start, end) if start and end else None)
    stops = stop_tokens(generation, tokenizer, template)
    vocabulary = read_vocabulary(tokenizer, vocabulary_size, stops)
    backend = start_backend(vocabulary)
    sees = isinstance(backend, LocalLanguageModel) and backend.takes_images
    defaults = default_sampling(generation)
    return assemble(
        backend,
        tokenizer,
        template,
        vocabulary,
        defaults,
        sandbox,
        options,
        vision if sees else None,
    )
