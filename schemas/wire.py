"""The rule for every object a user sends: each field is honoured, harmless or refused."""

import codecs
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any, ClassVar, Self

from jiter import from_json
from pydantic import BaseModel, BeforeValidator, ConfigDict, GetCoreSchemaHandler, model_validator
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, to_json

from schemas.errors import InvalidRequestError, require_at_most

_LONGEST_QUOTED_NAME = 64
_UNION_MEMBERS = ("bool", "int", "str", "ContentPart", "NamedTool")


@dataclass(frozen=True)
class Unsupported:
    """A field that other servers have. Only the values that ask for nothing are accepted."""

    neutral: tuple[object, ...] = ()
    nearest: str | None = None


def parse_json(data: bytes, subject: str, *, unique_keys: bool = False) -> Any:
    """Unlike the standard parser, this one bounds nesting and refuses lone surrogates."""
    try:
        plain = data.removeprefix(codecs.BOM_UTF8)
        value = from_json(plain, allow_inf_nan=False, catch_duplicate_keys=unique_keys)
    except ValueError as error:
        reason = f"{subject} is not valid JSON in UTF-8: {error!s:.300}"
        raise InvalidRequestError(reason) from error
    # The parser reads 1e999 as infinity. Writing the value out finds that far faster than a walk.
    written = to_json(value, inf_nan_mode="constants")
    if b"Infinity" in written and written != to_json(value, inf_nan_mode="null"):
        raise InvalidRequestError(f"{subject} has a number that is too large for a 64-bit float.")
    return value


def at_most(limit: int, things: str, param: str = "questions") -> BeforeValidator:
    """A 413 before any of the items is looked at."""

    def check(items: Any) -> Any:
        if isinstance(items, list | dict):
            require_at_most(limit, len(items), things, param)
        return items

    return BeforeValidator(check)


def lower_case(value: Any) -> Any:
    return str(value).lower()


def as_text(content: Any) -> str:
    """A field that may be any JSON, as a model reads it."""
    if content is None or isinstance(content, str):
        return content or ""
    return json.dumps(content, ensure_ascii=False)


def neutral_at(**defaults: object) -> dict[str, Unsupported]:
    return {name: Unsupported((value,)) for name, value in defaults.items()}


def field_error(field: str, reason: str) -> PydanticCustomError:
    """An error that a whole-object validator pins on one field."""
    return PydanticCustomError("field", "{reason}", {"field": field, "reason": reason})


def suggestion(name: str, known: Iterable[str]) -> str:
    matches = get_close_matches(name[:_LONGEST_QUOTED_NAME].lower(), list(known), n=1, cutoff=0.7)
    return f"; did you mean `{matches[0]}`?" if matches else ""


def explain(errors: Iterable[ErrorDetails]) -> tuple[str | None, str]:
    """The path and the reason of the most specific validation error."""
    error = max(errors, key=_specificity)
    steps = [step for step in error["loc"] if not _names_union_member(step)]
    if error["type"] == "field":
        steps.append(error["ctx"]["field"][:_LONGEST_QUOTED_NAME])
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    return path.removeprefix(".") or None, error["msg"]


def _specificity(error: ErrorDetails) -> tuple[bool, int, bool]:
    """A union reports an error for each member. Most of them say only that the type is wrong."""
    return not error["type"].endswith("_type"), len(error["loc"]), error["type"] == "string_type"


def _names_union_member(step: int | str) -> bool:
    return isinstance(step, str) and (step in _UNION_MEMBERS or "[" in step)


def _fail_fast(schema: Any) -> None:
    """Lists and objects stop at their first bad item: an error for each would take seconds."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "set", "frozenset", "dict"):
            schema["fail_fast"] = True
        _fail_fast(list(schema.values()))
    elif isinstance(schema, list | tuple):
        for part in schema:
            _fail_fast(part)


class Wire(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    harmless: ClassVar[frozenset[str]] = frozenset()
    """Fields that can't change a reply, so they are accepted and dropped."""
    unsupported: ClassVar[Mapping[str, Unsupported]] = {}
    aliases: ClassVar[Mapping[str, str]] = {}
    """Other servers' names for our fields."""

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /
    ) -> CoreSchema:
        schema = handler(source)
        _fail_fast(handler.resolve_ref_schema(schema))
        return schema

    @classmethod
    @cache
    def _field_names(cls) -> frozenset[str]:
        return frozenset(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _screen_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = cls._field_names()
        kept: dict[str, Any] = {}
        for name, value in data.items():
            if value is None or name in cls.harmless:
                continue
            if (field := cls.aliases.get(name, name)) in known:
                if field in kept and kept[field] != value:
                    raise field_error(name, f"`{field}` is given twice, with different values")
                kept[field] = value
            elif (rule := cls.unsupported.get(name)) is None:
                raise field_error(name, f"unknown field{suggestion(name, known)}")
            elif value not in rule.neutral:
                hint = f"; the nearest supported field is `{rule.nearest}`" if rule.nearest else ""
                raise field_error(name, f"this server can't honour it{hint}")
        return kept


class Tagged(Wire):
    """An object whose `type` says which of its fields it has."""

    shapes: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Each type's own fields. A name that ends in `?` may be left out."""

    type: str

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        own, given = self.shapes[self.type], self.model_fields_set
        for field in own:
            if not field.endswith("?") and field not in given:
                raise field_error(field, f"the type `{self.type}` needs it")
        others = {name.rstrip("?") for shape in self.shapes.values() for name in shape}
        if foreign := given & others - {name.rstrip("?") for name in own}:
            raise field_error(min(foreign), f"the type `{self.type}` has no such field")
        return self
