"""A language model as the gateway sees it."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from transformers import GenerationConfig, PreTrainedTokenizerBase

from backends.base import LanguageBackend, Sampling
from backends.sandbox import Sandbox
from backends.vision import VisionProcessor
from backends.vocabulary import Vocabulary
from gateway.chat.prompt import Prompter
from gateway.chat.template import Markers, TemplateFacts
from gateway.constraints.compiler import ConstraintCompiler
from schemas.config import ModelOptions

logger = logging.getLogger(__name__)

_UNREAD_SETTINGS = ("bad_words_ids", "max_new_tokens", "no_repeat_ngram_size", "suppress_tokens")


@dataclass(frozen=True)
class Reasoning:
    """How a model's thought is opened and closed, with those texts as tokens."""

    markers: Markers
    grace: float
    marker_tokens: frozenset[int]
    line_ends: frozenset[int]
    opening: Sequence[int]
    ending: Sequence[int]
    """For a thought that the model closed: the marker, and the template's whitespace."""
    closing: Sequence[int]
    closing_after_line: Sequence[int]
    closing_after_cut: Sequence[int]

    @property
    def forced_tokens(self) -> int:
        """The most that we add to a reply. Text before a marker may take two more when cut."""
        return len(self.opening) + len(self.closing_after_cut) + 2


@dataclass(frozen=True)
class LanguageModel:
    backend: LanguageBackend
    prompter: Prompter
    template: TemplateFacts
    vocabulary: Vocabulary
    defaults: Sampling
    constraints: ConstraintCompiler
    reasoning: Reasoning | None
    added_tokens: Mapping[str, int]

    def single_tokens(self, markers: Iterable[str]) -> frozenset[int]:
        """The tokens of those markers that have one of their own."""
        return frozenset(self.added_tokens[each] for each in markers if each in self.added_tokens)


def assemble(
    backend: LanguageBackend,
    tokenizer: PreTrainedTokenizerBase,
    template: TemplateFacts,
    vocabulary: Vocabulary,
    defaults: Sampling,
    sandbox: Sandbox,
    options: ModelOptions,
    vision: VisionProcessor | None = None,
) -> LanguageModel:
    prompter = Prompter(tokenizer, template, vocabulary, backend, vision)
    markers = template.markers
    added = tokenizer.get_added_vocab().items()
    return LanguageModel(
        backend=backend,
        prompter=prompter,
        template=template,
        vocabulary=vocabulary,
        defaults=defaults,
        constraints=ConstraintCompiler(sandbox),
        reasoning=_reasoning(markers, prompter, vocabulary, options) if markers else None,
        added_tokens={text: token for text, token in added if token < len(vocabulary)},
    )


def _reasoning(
    markers: Markers, prompter: Prompter, vocabulary: Vocabulary, options: ModelOptions
) -> Reasoning:
    ending = markers.end + markers.after_end
    closing = options.reasoning_closing or markers.before_end
    if markers.end not in closing:
        closing += ending
    return Reasoning(
        markers=markers,
        grace=options.reasoning_grace,
        marker_tokens=frozenset(prompter.markup(markers.end)),
        line_ends=frozenset(
            token
            for token, text in enumerate(vocabulary.spellings)
            if b"\n" in text and not text.rpartition(b"\n")[2].strip()
        ),
        opening=prompter.markup(markers.start + markers.after_start),
        ending=prompter.markup(ending),
        closing=prompter.markup(closing),
        closing_after_line=prompter.markup(closing.removeprefix("\n")),
        closing_after_cut=prompter.markup(closing if options.reasoning_closing else f".{closing}"),
    )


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


def stop_tokens(
    config: GenerationConfig, tokenizer: PreTrainedTokenizerBase, template: TemplateFacts
) -> frozenset[int]:
    """Checkpoints often name their end-of-turn token in only one of these three places."""
    stated = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    candidates = [*stated, tokenizer.eos_token_id, template.turn_end]
    return frozenset(token for token in candidates if token is not None)
