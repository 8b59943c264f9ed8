"""What is settled about one prompt's replies before any of them starts."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from backends.base import BranchScores, Generation, Grammar
from gateway.chat.model import LanguageModel
from gateway.chat.option_tree import OptionTree
from gateway.chat.reader import TextRules
from gateway.tools.formats import CallFormat


@dataclass(frozen=True)
class ThoughtPlan:
    budget: int | None
    is_open: bool
    """Whether the prompt has opened the thought. If not, the model may."""


@dataclass(frozen=True)
class CallPlan:
    format: CallFormat
    parameters: Mapping[str, Any]
    """The schema of each function that may be called."""
    names: Grammar | None
    """The grammar of a call up to its arguments. None if there is only one function."""
    separator: str
    """What the model writes after a call to start another. Empty if a reply has only one."""
    triggers: Sequence[str]
    """Text in an answer that starts a call."""
    is_required: bool


@dataclass(frozen=True)
class ScoringPlan:
    """A choice that is made by the probabilities of whole options."""

    options: Sequence[str]
    spellings: Sequence[Sequence[int]]
    """Each option's tokens, with the one that ends the turn."""
    is_reported: bool
    """Whether the reply lists every option's score. If not, only the contenders are scored."""
    trees: dict[tuple[int, ...], OptionTree] = field(default_factory=dict)
    started: dict[tuple[int, ...], asyncio.Task[list[BranchScores]]] = field(default_factory=dict)
    """Both are by context, so that replies which didn't think apart are scored once."""


@dataclass(frozen=True, eq=False)
class Plan:
    model: LanguageModel
    generation: Generation
    """The answer as if it were the whole reply. Each backend call is a variation of it."""
    seeds: Sequence[int]
    rules: TextRules
    schema: Any = None
    """What a finished answer is validated against."""
    thought: ThoughtPlan | None = None
    calls: CallPlan | None = None
    scoring: ScoringPlan | None = None

    @property
    def is_free_text(self) -> bool:
        return self.generation.grammar is None and self.scoring is None
