"""What a readout is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from PIL import Image

from gateway.decisions.questions import Question
from schemas.wire import as_text


@dataclass
class Usage:
    input_tokens: int = 0
    """The state counts once where it is computed once."""
    cached_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(frozen=True)
class Situation:
    """What a group of questions is asked about, and on what terms."""

    state: object
    images: Sequence[Image.Image] = ()
    budget: int = 0
    cache_scope: str = ""
    param: str = "state"
    """What an error calls the state."""
    usage: Usage = field(default_factory=Usage)
    """A readout adds to it."""

    @property
    def text(self) -> str:
        return as_text(self.state)


@dataclass(frozen=True)
class Reading:
    logits: Sequence[float]
    """One for each option. Only their differences mean anything."""
    thought: str = ""


class Readout(Protocol):
    @property
    def takes_images(self) -> bool: ...

    @property
    def can_think(self) -> bool: ...

    @property
    def is_trained(self) -> bool:
        """A trained readout gets the options in the caller's order, as it did in training."""

    async def read(self, situation: Situation, questions: Sequence[Question]) -> list[Reading]: ...
