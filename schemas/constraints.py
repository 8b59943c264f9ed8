"""The many spellings of a constraint on a reply, and the one form that they all come to."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator
from pydantic_core import PydanticCustomError, from_json

from schemas.wire import Wire, field_error

MAX_CHOICES = 1024
MAX_CHOICE_CHARACTERS = 65_536
MAX_SOURCE_CHARACTERS = 262_144
MAX_SCHEMA_DEPTH = 64

_WRAPPER_KEYS = {"name", "description", "schema", "strict"}


def _read_schema(value: Any) -> Any:
    """vLLM's and SGLang's clients may send a schema as a string."""
    schema = from_json(value, allow_inf_nan=False) if isinstance(value, str) else value
    if isinstance(schema, dict) and "schema" in schema and schema.keys() <= _WRAPPER_KEYS:
        reason = "is a wrapper, which would allow any JSON; give only what is under its `schema`"
        raise PydanticCustomError("wrapper", reason)
    level = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        containers = (each.values() if isinstance(each, dict) else each for each in level)
        level = [
            item
            for items in containers
            if not isinstance(items, str | int | float | None)
            for item in items
            if isinstance(item, dict | list)
        ]
    if level:
        raise PydanticCustomError("depth", f"may nest at most {MAX_SCHEMA_DEPTH} levels deep")
    if len(json.dumps(schema, ensure_ascii=False, allow_nan=False)) > MAX_SOURCE_CHARACTERS:
        raise PydanticCustomError("size", f"may have at most {MAX_SOURCE_CHARACTERS} characters")
    return schema


def _check_choices(options: list[str]) -> list[str]:
    if sum(map(len, options)) > MAX_CHOICE_CHARACTERS:
        reason = f"the options may have at most {MAX_CHOICE_CHARACTERS} characters in all"
        raise PydanticCustomError("size", reason)
    return options


JsonSchema = Annotated[dict[str, Any] | bool, BeforeValidator(_read_schema)]
Source = Annotated[str, Field(max_length=MAX_SOURCE_CHARACTERS)]
Choices = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    Field(min_length=1, max_length=MAX_CHOICES),
    AfterValidator(_check_choices),
]
ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class Constraint:
    kind: Literal["choice", "regex", "schema", "grammar"]
    source: Any
    param: str = field(compare=False)
    """The request field that it came in."""


class NamedSchema(Wire):
    definition: JsonSchema = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = False
    """A schema is enforced in any case. Only a relay passes these three on."""


class ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: JsonSchema | None = Field(None, alias="schema")
    """Where llama.cpp's clients put the schema."""

    @property
    def schemas(self) -> list[Any]:
        given = [self.json_schema and self.json_schema.definition, self.definition]
        return [schema for schema in given if schema is not None]

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.type == "json_schema" and not self.schemas:
            raise field_error("json_schema", "is needed when `type` is `json_schema`")
        if self.type == "text" and self.schemas:
            raise field_error("type", "must not be `text` when a schema is given")
        return self


class StructuredOutputs(Wire):
    # Whitespace is always fixed, and no other engine is ever tried.
    harmless = frozenset({"disable_any_whitespace", "disable_fallback"})

    choice: Choices | None = None
    regex: Source | None = None
    definition: JsonSchema | None = Field(None, alias="json")
    json_object: bool = False
    grammar: Source | None = None


class ConstrainedRequest(Wire):
    """At most one constraint, though it may be given in several spellings."""

    guided_choice: Choices | None = None
    """The reply is exactly one of these strings."""
    guided_regex: Source | None = None
    """The whole reply matches this expression."""
    guided_json: JsonSchema | None = None
    """The reply is JSON that satisfies this schema."""
    guided_grammar: Source | None = None
    """The reply follows this EBNF, from its rule `root`."""
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    json_schema: JsonSchema | None = None
    grammar: Source | None = None
    ebnf: Source | None = None
    regex: Source | None = None

    _constraint: Constraint | None = PrivateAttr(None)

    @property
    def constraint(self) -> Constraint | None:
        return self._constraint

    @property
    def choices(self) -> list[str]:
        constraint = self._constraint
        return constraint.source if constraint and constraint.kind == "choice" else []

    def _spellings(self) -> Iterator[Constraint]:
        outputs, shape = self.structured_outputs, self.response_format
        yield Constraint("choice", self.guided_choice, "guided_choice")
        yield Constraint("choice", outputs.choice, "structured_outputs.choice")
        yield Constraint("regex", outputs.regex, "structured_outputs.regex")
        yield Constraint("schema", outputs.definition, "structured_outputs.json")
        yield Constraint("grammar", outputs.grammar, "structured_outputs.grammar")
        for name in ("guided_regex", "regex"):
            yield Constraint("regex", getattr(self, name), name)
        for name in ("guided_json", "json_schema"):
            yield Constraint("schema", getattr(self, name), name)
        for name in ("guided_grammar", "grammar", "ebnf"):
            # llama.cpp's clients send an empty grammar for none.
            yield Constraint("grammar", getattr(self, name) or None, name)
        for schema in shape.schemas if shape else ():
            yield Constraint("schema", schema, "response_format")
        if shape and shape.type == "json_object" and not shape.schemas:
            yield Constraint("schema", ANY_OBJECT, "response_format")
        if outputs.json_object:
            yield Constraint("schema", ANY_OBJECT, "structured_outputs.json_object")

    @model_validator(mode="after")
    def _find_constraint(self) -> Self:
        for given in self._spellings():
            if given.source is None or given == self._constraint:
                continue
            if self._constraint is not None:
                raise field_error(given.param, f"conflicts with `{self._constraint.param}`")
            self._constraint = given
        return self
