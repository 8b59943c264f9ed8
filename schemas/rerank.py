"""POST /v1/rerank, /v2/rerank and /rerank: the shapes of Cohere, Jina, Voyage, TEI and vLLM."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal, NotRequired, Self, TypedDict

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)
from pydantic_core import PydanticCustomError

from schemas.wire import Unsupported, Wire, at_most, field_error, lower_case, neutral_at

MAX_DOCUMENTS = 10_000


def _power_of_two(size: int) -> int:
    if size not in (2**power for power in range(8)):
        raise PydanticCustomError("chunk_size", "must be a power of two, from 1 to 128")
    return size


def _total_length(tokens: int) -> int:
    if tokens < 1 and tokens != -1:
        raise PydanticCustomError("length", "must be 1 or more, or -1 for the model's length")
    return tokens


ChunkSize = Annotated[int, AfterValidator(_power_of_two)]
Direction = Annotated[Literal["right", "left"], BeforeValidator(lower_case)]


class Truncation(Wire):
    """A caller's leave to cut what doesn't fit."""

    harmless = frozenset({"priority", "request_id", "user"})
    aliases: ClassVar[Mapping[str, str]] = {"truncation_side": "truncation_direction"}

    model: str | None = None
    """May be left out when only one model fits."""
    truncate: bool = False
    """Cut to one window."""
    truncation: bool = False
    """Cut only what would be refused as too long. Voyage's SDK sends it unasked."""
    truncate_prompt_tokens: Annotated[int, AfterValidator(_total_length)] | None = None
    """Cut to this many tokens in all, or with -1 to the model's length."""
    truncation_direction: Direction = "right"
    """The end that is cut off."""

    @property
    def cuts(self) -> bool:
        return self.truncate or self.truncate_prompt_tokens is not None

    @property
    def keeps_end(self) -> bool:
        return self.truncation_direction == "left"

    def clip(self, text: str, characters: int) -> str:
        return text[-characters:] if self.keeps_end else text[:characters]

    def length(self, models_own: int) -> int:
        asked = self.truncate_prompt_tokens or -1
        return models_own if asked == -1 else min(asked, models_own)


class RerankRequest(Truncation):
    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        **neutral_at(return_embeddings=False),
        "relevant_spans": Unsupported(),
        "use_activation": Unsupported((True,), "raw_scores"),
    }
    aliases: ClassVar[Mapping[str, str]] = {
        **Truncation.aliases,
        "top_k": "top_n",
        "return_text": "return_documents",
        "max_tokens_per_query": "query_max_length",
    }

    query: str = Field(min_length=1)
    documents: Annotated[
        list[dict[str, Any] | str], at_most(MAX_DOCUMENTS, "documents", "documents")
    ] = []
    texts: Annotated[list[str], at_most(MAX_DOCUMENTS, "documents", "texts")] = []
    """TEI's name for the documents. The reply then has TEI's shape."""
    rank_fields: list[str] = Field(["text"], min_length=1, max_length=64)
    """What is read of a document that is an object."""
    instruction: str = ""
    top_n: int = Field(0, ge=-1)
    """How many results to return. 0 and -1 return all."""
    return_documents: bool = False
    return_margin: bool = False
    """Add each document's raw logit as `margin`."""
    raw_scores: bool = False
    """Give the margin as the score."""
    max_tokens_per_doc: int = Field(0, ge=0)
    """Cut each document to this many tokens. 0 is no limit."""
    max_chunks_per_doc: int = Field(0, ge=0)
    """Read only this many of a document's windows. 0 is no limit."""
    query_max_length: int = Field(0, ge=0)
    document_max_length: int = Field(0, ge=0)
    """Each cuts to this many tokens. For KaLM, they also replace the checkpoint's lengths."""
    encoder_chunk_size: ChunkSize | None = None
    cache_salt: str = Field("", max_length=1024)

    @property
    def is_tei(self) -> bool:
        return "texts" in self.model_fields_set

    @model_validator(mode="after")
    def _check_documents(self) -> Self:
        if self.is_tei == ("documents" in self.model_fields_set):
            raise field_error("documents", "give either this or `texts`")
        if len(set(self.rank_fields)) < len(self.rank_fields):
            raise field_error("rank_fields", "names a field twice")
        for at, document in enumerate(self.documents):
            if isinstance(document, dict) and all(
                document.get(name) is None for name in self.rank_fields
            ):
                names = " or ".join(f"`{name[:64]}`" for name in self.rank_fields)
                raise field_error(
                    f"documents[{at}]", f"has no {names}; `rank_fields` says what is read"
                )
        return self

    @model_validator(mode="after")
    def _check_rank_fields(self) -> Self:
        """A string counts as an object with only a `text`."""
        documents = self.documents or self.texts
        for name in self.rank_fields if documents else ():
            if not any(
                name == "text" if isinstance(each, str) else name in each for each in documents
            ):
                raise field_error("rank_fields", f"no document has `{name[:64]}`")
        return self


class RerankRow(BaseModel):
    """A line of `logitgate rerank`'s input. Its other fields are copied to the output."""

    model_config = ConfigDict(extra="allow", strict=True)

    query: str = Field(min_length=1)
    document: str
    instruction: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_shape(cls, row: Any) -> Any:
        if not isinstance(row, dict):
            raise PydanticCustomError("row", "must be a JSON object with `query` and `document`")
        for name in row.keys() - cls.model_fields.keys():
            if _is_misspelt_instruction(name):
                raise field_error(name, "unknown field; did you mean `instruction`?")
        return row


@lru_cache(1024)
def _is_misspelt_instruction(name: str) -> bool:
    """Only one slip counts, since words such as `introduction` differ by little more."""
    name = name[:64].strip().lower()
    return name == "instruct" or bool(get_close_matches(name, ["instruction"], cutoff=0.9))


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    margin: NotRequired[float]
    document: NotRequired[dict[str, Any] | str]


class TeiResult(TypedDict):
    index: int
    score: float
    margin: NotRequired[float]
    text: NotRequired[str]


class TokenUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Ranking(TypedDict):
    id: str
    model: str
    results: list[RerankResult]
    data: NotRequired[list[RerankResult]]
    """The results again, where Voyage's clients read them."""
    usage: TokenUsage
