"""POST /v1/embeddings."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypedDict

from pydantic import Field, PositiveInt, field_validator, model_validator
from pydantic_core import PydanticCustomError

from schemas.rerank import TokenUsage, Truncation
from schemas.wire import Unsupported, at_most, field_error, neutral_at

MAX_INPUTS = 2048


class EmbeddingRequest(Truncation):
    unsupported: ClassVar[Mapping[str, Unsupported]] = neutral_at(output_dtype="float")
    aliases: ClassVar[Mapping[str, str]] = {**Truncation.aliases, "output_dimension": "dimensions"}

    input: Annotated[list[str], Field(min_length=1), at_most(MAX_INPUTS, "inputs", "input")]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    """Keep only this many. A model that normalises its vectors does so again."""
    prompt_name: str | None = None
    """One of the checkpoint's prompts, such as `query`, to put before each text."""
    input_type: Literal["query", "document"] | None = None
    """Voyage's way to choose the prompt."""

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        if self.input_type and self.prompt_name is not None:
            raise field_error("input_type", "give either this or `prompt_name`")
        return self

    @field_validator("input", mode="before")
    @classmethod
    def _texts_only(cls, value: Any) -> Any:
        if isinstance(value, list) and any(isinstance(item, int | list) for item in value):
            raise PydanticCustomError(
                "tokens",
                "must be text, since token ids from another tokenizer would give wrong vectors. "
                "With LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False",
            )
        return [value] if isinstance(value, str) else value


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: TokenUsage
