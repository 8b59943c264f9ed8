"""The seam between the gateway and a backend: the protocols, and the values that cross them."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from schemas.generation import FinishReason

# Dividing by less could overflow, and would pick the best token anyway.
_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: grammar, bias, penalties, temperature, top_k, top_p, min_p."""

    seed: int = 0
    is_repeatable: bool = True
    """False lets an engine, for which a seed is costly, draw without it."""
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW or self.top_k == 1 or self.top_p == 0


@dataclass(frozen=True)
class Grammar:
    """The text a reply may have, as EBNF with a rule named `root`."""

    ebnf: str


@dataclass(frozen=True, eq=False)
class Images:
    """A prompt's images, as the model's processor prepared them."""

    length: int
    """How many of the prompt's first tokens it takes to hold them all."""
    pixels: Mapping[str, Any]
    """Arrays, by the model's keyword."""
    marks: Mapping[str, Any]
    """More of them, shaped (1, length), which are 0 for a token of text."""
    digest: str
    """Equal for equal pixels. The tokens alone don't tell two images apart."""


@dataclass(frozen=True)
class Generation:
    """One reply to produce. The prompt and `max_tokens` together fit the context."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0
    banned_tokens: frozenset[int] = frozenset()
    replied: int = 0
    """How many of the prompt's last tokens belong to the reply, which this call goes on with."""
    grammar: Grammar | None = None
    alternatives: int | None = None
    """How many top tokens to report at each position; None reports no log-probabilities."""
    cache_scope: str = ""
    """Work is shared only between requests with the same scope."""
    images: Images | None = None


@dataclass(frozen=True, slots=True)
class Token:
    """Log-probabilities are the model's raw ones, before any sampling setting or grammar."""

    id: int
    logprob: float | None = None
    alternatives: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next tokens of a reply. A stop token that the model chose is among them."""

    tokens: Sequence[Token]
    cached_tokens: int
    """How much of the prompt was not computed for this reply. Some engines tell only at the end."""
    finish_reason: FinishReason | None = None


TokenStream = AsyncGenerator[Chunk, None]


@dataclass(frozen=True)
class Branch:
    """Texts that might follow one context. Neither the context nor any of them is empty."""

    context: Sequence[int]
    continuations: Sequence[Sequence[int]]
    images: Images | None = None


@dataclass(frozen=True)
class BranchScores:
    logprobs: Sequence[Sequence[float]]
    """For each continuation, the raw log-probability of each of its tokens."""
    cached_tokens: int


@dataclass(frozen=True)
class Pair:
    """A query and a document as one sequence, or a text alone."""

    ids: Sequence[int]
    type_ids: Sequence[int] | None


@dataclass(frozen=True)
class SplitPair:
    """The same for a model that encodes the document apart, in states of `chunk_size` tokens."""

    query: Sequence[int]
    document: Sequence[int]
    chunk_size: int
    cache_scope: str


@dataclass(frozen=True)
class Verdict:
    logits: Mapping[str, Mapping[str, float]]
    """By question and option, under the names that transformers' decision pipeline gives them."""
    tokens: int


class Backend(Protocol):
    @property
    def context_length(self) -> int: ...

    async def is_healthy(self) -> bool: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class CacheUse:
    """In tokens."""

    held: int
    reusable: int
    free: int


@runtime_checkable
class Caching(Protocol):
    def cache_use(self) -> CacheUse: ...


@runtime_checkable
class Replicated(Protocol):
    def replicas_up(self) -> list[bool]: ...


class LanguageBackend(Backend, Protocol):
    async def prepare(self, grammar: Grammar) -> None:
        """Refuses a grammar that it can't enforce, long before a reply comes to need it."""

    async def check(self, generation: Generation) -> None:
        """Refuses what it can't do exactly. `replied` is set if the reply may take more calls."""

    async def generate(self, generation: Generation) -> TokenStream:
        """Closing the stream cancels the work."""

    async def score(self, branches: Sequence[Branch], cache_scope: str = "") -> list[BranchScores]:
        """The branches arrive together, so that what they share is computed once."""


class PassBackend[Item, Result](Backend, Protocol):
    """A model that answers in one forward pass.

    A reranker gives a pair's margin, which is its relevance as a logit. An embedding model gives
    a vector. transformers' decision pipeline gives a verdict on one of its inputs.
    """

    async def run(self, items: Sequence[Item]) -> list[Result]:
        """Each result is the same whatever else is in the batch."""
