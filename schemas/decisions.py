"""What the two decision routes share."""

from typing import Literal, TypedDict

from pydantic import Field

from schemas.chat import Budget
from schemas.wire import Wire

DEFAULT_MODEL = "jev-latest"
MAX_QUESTIONS = 400
MAX_OPTIONS = 255

QuestionKind = Literal["choice", "score", "noul"]
ReadoutName = Literal["likelihood", "letters", "head", "reranker"]


class DecisionOptions(Wire):
    model: str | None = None
    """`jev-latest`, or none, is the server's default decision model."""
    readout: ReadoutName | Literal["auto"] = "auto"
    """How probabilities are read from the model."""
    reasoning_budget: Budget = 0
    """How many tokens the model may think for, about each question. -1 is no cap."""
    cache_salt: str = Field("", max_length=1024)
    """Requests share cached prompts only when their salts are equal."""


class Reasoned(TypedDict, total=False):
    reasoning: str
    """The model's thought about the question, if it had one."""
