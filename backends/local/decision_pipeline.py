"""Checkpoints in transformers' own decision layouts, run by that library's pipeline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DecisionConfig,
    DecisionPipeline,
    JevConfig,
    JevForDecision,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.decision.modeling_utils import DecisionMixin

from backends.base import Verdict
from backends.checkpoint import Checkpoint
from backends.decision_layouts import head_settings
from schemas.errors import ContextLengthError, InvalidRequestError, first_line


@dataclass(frozen=True)
class Layout:
    source: Any
    """What has the `from_pretrained` to load it with."""
    config: PreTrainedConfig
    prompts: DecisionConfig


def read_layout(checkpoint: Checkpoint) -> Layout:
    """Also fetches the head's weights, and any adapter."""
    checkpoint.fetch(*JevConfig.extra_files)
    config: Any
    if settings := head_settings(checkpoint.folder):
        # The library would read config.json itself, where it may not know the model's name.
        backbone = checkpoint.config.to_dict()
        files: dict[str, Any] = {"decision_config": settings}
        prompts = JevConfig.decision_config(files, backbone)
        config = JevConfig(text_config=backbone, **files)
    else:
        config, prompts = JevForDecision.checkpoint_config(checkpoint.folder)
    config = config or checkpoint.config
    prompts = prompts or DecisionConfig.from_pretrained(checkpoint.folder)
    if prompts.adapter:
        checkpoint.fetch(f"{prompts.adapter}/*")
    if isinstance(config, JevConfig):
        # The mixin's own `from_pretrained` fails when asked which tensors were missing.
        return Layout(super(DecisionMixin, JevForDecision), config, prompts)
    auto_class = AutoModelForImageTextToText if checkpoint.has_vision else AutoModelForCausalLM
    return Layout(auto_class, config, prompts)


class PipelineRunner:
    """Takes one request at a time, so that a refusal concerns no other."""

    def __init__(
        self, model: PreTrainedModel, prompts: DecisionConfig, preparer: Any, context_length: int
    ) -> None:
        """`preparer` is a tokenizer, or a vision model's processor."""
        tokenizer = getattr(preparer, "tokenizer", preparer)
        processor = None if tokenizer is preparer else preparer
        self._pipeline = DecisionPipeline(
            model=model,
            tokenizer=tokenizer,
            processor=processor,
            decision_config=prompts,
            device=model.device,
        )
        self._context_length = context_length

    def __call__(self, requests: Sequence[Mapping[str, Any]]) -> list[Verdict]:
        return [self._decide(request) for request in requests]

    def _decide(self, request: Mapping[str, Any]) -> Verdict:
        try:
            prepared = self._pipeline.preprocess(dict(request))
            if not isinstance(self._pipeline.model, DecisionMixin):  # It reads labels' tokens.
                for question in (each for _, own in prepared["prompts"] for each in own):
                    self._pipeline.label_token_ids(tuple(question.labels))
        except (TemplateError, ValueError) as error:
            raise InvalidRequestError(
                f"The model refused the request: {first_line(error)}"
            ) from error
        lengths = [inputs["input_ids"].shape[-1] for inputs, _ in prepared["prompts"]]
        if (longest := max(lengths)) > self._context_length:
            cause = f"the prompt has {longest} tokens, {longest - self._context_length} too many"
            raise ContextLengthError(cause, self._context_length, param="questions")
        outputs = self._pipeline.forward(prepared)
        scores = {}
        for (_, questions), rows in zip(outputs["prompts"], outputs["scores"], strict=True):
            if not torch.cat(rows).isfinite().all():
                raise FloatingPointError("the scores are not finite")
            for question, row in zip(questions, rows, strict=True):
                scores[question.name] = dict(zip(question.options, row.tolist(), strict=True))
        return Verdict(scores, sum(lengths))
