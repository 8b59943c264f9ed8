"""What an engine's adapter translates. Everything else is written once, above it."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from backends.base import Generation, Grammar, TokenStream
from backends.remote.discovery import Card
from backends.remote.link import Link
from backends.remote.skipping import Skipping
from backends.vocabulary import Vocabulary
from schemas.errors import InvalidRequestError, ReplicaLostError, UpstreamError
from schemas.generation import FinishReason


@dataclass(frozen=True)
class Position:
    """A place in a text, and the tokens whose log-probabilities are wanted there."""

    context: Sequence[int]
    stem: Sequence[int]
    wanted: Sequence[int]

    @property
    def prompt(self) -> list[int]:
        return [*self.context, *self.stem]

    def __len__(self) -> int:
        return len(self.context) + len(self.stem)


@dataclass(frozen=True)
class BatchLimits:
    """How much one scoring request may ask, and how many of them may run together."""

    positions: int
    wanted: int = sys.maxsize
    """Different tokens, over all its positions."""
    at_once: int = 4


@dataclass(frozen=True)
class NextTokens:
    logprobs: Mapping[int, float]
    cached_tokens: int


@dataclass(frozen=True)
class Adapter(ABC):
    """One replica's, for the length of a call."""

    title: ClassVar[str]
    batch_limits: ClassVar[BatchLimits]

    link: Link
    card: Card
    vocabulary: Vocabulary
    """Empty for a classifier."""
    has_tenants: bool

    @property
    @abstractmethod
    def skipping(self) -> Skipping:
        """How forced text in the middle of a reply is worth skipping on this engine."""

    @abstractmethod
    def check(self, generation: Generation) -> None:
        """Refuses what the engine would get wrong."""

    def check_model(self, config: PreTrainedConfig, *, reranks: bool) -> None:  # noqa: B027
        """Raises a SetupError if the engine can't be running this model, or would run it wrong."""

    async def check_grammar(self, grammar: Grammar) -> None:  # noqa: B027
        """Refuses one that xgrammar reads and the engine doesn't."""

    @abstractmethod
    async def detokenize(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def generate(self, generation: Generation, pauses: Collection[str]) -> TokenStream:
        """The reply's tokens, up to the first that holds one of `pauses`, if `skipping` has those.

        It may run past a stop token. If it ends with `stop` before one, it is called again.
        """

    @abstractmethod
    async def next_tokens(self, positions: Sequence[Position], scope: str) -> list[NextTokens]:
        """The raw log-probabilities of at least the wanted tokens, at each position."""

    @abstractmethod
    async def rerank(self, query: str, documents: Sequence[str]) -> list[float]:
        """A classifier's margins."""

    def refuse(self, param: str, reason: str) -> InvalidRequestError:
        return InvalidRequestError(f"`{param}`: this model's {self.title} {reason}.", param=param)

    def refuse_counting(self, generation: Generation, reason: str) -> None:
        for param in ("presence_penalty", "frequency_penalty"):
            if getattr(generation.sampling, param):
                raise self.refuse(param, reason)


FORGETS_COUNTS = "would forget its counts after a thought, or before a tool call"


def seed_of(generation: Generation) -> int | None:
    """Of 31 bits. A call that goes on with a reply must not repeat the first call's draws."""
    sampling = generation.sampling
    return hash((sampling.seed, generation.replied)) % 2**31 if sampling.is_repeatable else None


def finish_reason(given: str | None) -> FinishReason | None:
    if given == "abort":
        raise ReplicaLostError("The upstream aborted the request.")
    if given not in (None, "stop", "length"):
        raise UpstreamError(f"The upstream ended the reply with `{given[:32]}`.")
    return None if given is None else "stop" if given == "stop" else "length"


def cut_short() -> ReplicaLostError:
    return ReplicaLostError("The upstream's stream ended before the reply did.")


def require_whole_prompt(length: int, read: int) -> None:
    if read != length:
        raise UpstreamError(f"The upstream read {read} tokens of a prompt of {length}.")


def best(logprobs: Mapping[int, float], count: int) -> list[tuple[int, float]]:
    return sorted(logprobs.items(), key=lambda pair: -pair[1])[:count]


def by_index(results: Iterable[Mapping[str, Any]], field: str, count: int) -> list[float]:
    scores = {result["index"]: float(result[field]) for result in results}
    return [scores[at] for at in range(count)]
