"""What chat and plain completions have in common, on the way in and on the way out."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NotRequired, Self, TypedDict

from pydantic import Field, StrictInt, field_validator, model_validator

from schemas.constraints import ConstrainedRequest
from schemas.wire import Unsupported, Wire, field_error, neutral_at

MAX_REPLIES = 128
MAX_TOP_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
LOWEST_LOGPROB = -1e9
"""Stands in for minus infinity, which JSON lacks."""

TokenId = Annotated[StrictInt, Field(ge=0)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]

_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")

# A scored choice is drawn from the raw probabilities, so none of these can act on it.
_NEUTRAL_SAMPLING: Mapping[str, tuple[object, ...]] = {
    "top_p": (None, 1),
    "top_k": (None, 0, -1),
    "min_p": (None, 0),
    "repetition_penalty": (None, 1),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
}


class StreamOptions(Wire):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool = False
    """End the stream with a chunk that holds only usage."""
    continuous_usage_stats: bool = False
    """Put the usage so far on every chunk."""


class GenerationRequest(ConstrainedRequest):
    """A sampling field left unset takes its value from the model's generation config."""

    harmless = frozenset(
        {
            "guided_decoding_backend",
            "metadata",
            "prediction",
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
            "request_id",
            "safety_identifier",
            "service_tier",
            "store",
            "user",
        }
    )
    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        "best_of": Unsupported((1,), "n"),
        "use_beam_search": Unsupported((False,), "n"),
        "include_stop_str_in_output": Unsupported((False,), "stop"),
        "prompt_logprobs": Unsupported(nearest="choice_logprobs"),
        # The defaults of vLLM, then those of llama.cpp.
        **neutral_at(
            bad_words=[],
            length_penalty=1,
            priority=0,
            return_token_ids=False,
            skip_special_tokens=True,
            spaces_between_special_tokens=True,
        ),
        **neutral_at(id_slot=-1, mirostat=0, n_probs=0, timings_per_token=False, typical_p=1),
        **neutral_at(dry_multiplier=0, xtc_probability=0),
        "repeat_last_n": Unsupported((-1,), "repetition_penalty"),
        "truncate_prompt_tokens": Unsupported(),
    }
    aliases: ClassVar[Mapping[str, str]] = {"repeat_penalty": "repetition_penalty"}

    model: str | None = None
    """May be left out when the server has one language model."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_REPLIES)

    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    """0 and -1 keep every token."""
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    """-1 picks a random seed, as leaving it out does."""

    max_tokens: int | None = None
    """Unset or -1 means the rest of the context."""
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    """Other names for `max_tokens`. When several are given, the smallest holds."""
    min_tokens: int = Field(0, ge=0)
    stop: list[StopString] = Field([], max_length=MAX_STOP_STRINGS)
    stop_token_ids: frozenset[TokenId] = frozenset()
    ignore_eos: bool = False

    choice_logprobs: bool = False
    """Score every option of `guided_choice` and return the distribution."""

    cache_prompt: bool = True
    """False computes the prompt afresh and shares it with no other request."""
    cache_salt: str = Field("", max_length=1024)
    """Requests share cached prompts only when their salts are equal."""

    @property
    def token_limit(self) -> int | None:
        limits = (getattr(self, field) for field in _TOKEN_LIMITS)
        return min((limit for limit in limits if limit is not None), default=None)

    @property
    def alternatives(self) -> int | None:
        """How many top tokens to report at each position; None asks for no log-probabilities."""
        raise NotImplementedError

    @field_validator("seed", *_TOKEN_LIMITS)
    @classmethod
    def _minus_one_is_unset(cls, value: int | None) -> int | None:
        return None if value == -1 else value

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_stop_is_a_list(cls, value: Any) -> Any:
        stops = [value] if isinstance(value, str) else value
        return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _read_llama_cpp_bias(cls, value: Any) -> Any:
        """There, the bias may be a list of pairs, and `false` bans a token."""
        try:
            return {token: -100 if bias is False else bias for token, bias in dict(value).items()}
        except (TypeError, ValueError):
            return value

    @model_validator(mode="before")
    @classmethod
    def _best_of_n_is_neutral(cls, data: Any) -> Any:
        if isinstance(data, dict) and "best_of" in data and data["best_of"] == data.get("n"):
            return data | {"best_of": None}
        return data

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        for field in _TOKEN_LIMITS:
            if (limit := getattr(self, field)) is not None and limit < 1:
                raise field_error(field, "must be at least 1, or -1 for no limit")
        if self.token_limit is not None and self.min_tokens > self.token_limit:
            raise field_error("min_tokens", "must not exceed `max_tokens`")
        return self

    @model_validator(mode="after")
    def _check_constraint(self) -> Self:
        if self.constraint is None:
            return self
        param = self.constraint.param
        for field in ("ignore_eos", "min_tokens"):
            if getattr(self, field):
                raise field_error(field, f"can't go with `{param}`, which ends the reply")
        if self.constraint.kind == "schema":
            # JSON escapes control characters, so these could match only in the white space that
            # a relay's upstream may lay it out with.
            stops = [stop for stop in self.stop if min(stop) >= " "]
            object.__setattr__(self, "stop", stops)
        for stop in self.stop:
            if not self.choices or any(stop in choice for choice in self.choices):
                raise field_error("stop", f"{stop!r} would cut a reply short of `{param}`")
        return self

    @model_validator(mode="after")
    def _check_choice_logprobs(self) -> Self:
        if not self.choice_logprobs:
            return self
        if not self.choices:
            raise field_error("choice_logprobs", "needs `guided_choice`, the options to score")
        if len(set(self.choices)) < len(self.choices):
            raise field_error("guided_choice", "the options must differ to be scored")
        if self.alternatives:
            raise field_error("choice_logprobs", "scores whole options, so it has no top logprobs")
        for field, neutral in _NEUTRAL_SAMPLING.items():
            if getattr(self, field) not in neutral:
                raise field_error(field, "can't go with `choice_logprobs`, which uses raw scores")
        return self


class ChoiceLogprob(TypedDict):
    choice: str
    logprob: float
    probability: float


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class ReplyChoice(TypedDict):
    index: int
    finish_reason: FinishReason | None
    choice_logprobs: NotRequired[list[ChoiceLogprob]]


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: NotRequired[Usage]
