"""The one form that both routes, and every command, put a request in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gateway.images import Picture
from schemas.decisions import QuestionKind

DEFAULT_INSTRUCTIONS = "Choose the best matching option."


def image_label(number: int) -> str:
    """Images come before the text, where this stands for each."""
    return f"[image {number}]"


@dataclass(frozen=True, order=True)
class Option:
    name: str = ""
    description: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.name, self.description)))


@dataclass(frozen=True)
class Question:
    kind: QuestionKind
    instructions: str
    options: Sequence[Option]
    """A score's are its levels, lowest first. A noul's are false and then true, with no names."""
    param: str
    """Where it stands in the request. The model never sees this."""
    pictures: tuple[Picture, ...] = ()
    """Those that only this question sees. They follow the state's."""


@dataclass(frozen=True)
class Inquiry:
    state: Any
    """Text, or JSON."""
    questions: Sequence[Question]
    pictures: tuple[Picture, ...] = ()
    budget: int = 0
    """Tokens of thought for each question; -1 is no cap."""
    cache_scope: str = ""
    param: str = "state"
    """The field that the state came in."""


def listed_options(question: Question) -> list[str]:
    """The options as lines of a prompt."""
    if question.kind != "noul":
        return list(map(str, question.options))
    sides = zip(("No", "Yes"), question.options, strict=True)
    return [str(Option(word, option.description)) for word, option in sides]
