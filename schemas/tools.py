"""Tools in a request, and calls of them in messages and replies."""

from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field, Json, ValidatorFunctionWrapHandler, WrapValidator
from pydantic_core import to_json

from schemas.constraints import MAX_SCHEMA_DEPTH, MAX_SOURCE_CHARACTERS, JsonSchema
from schemas.wire import Wire

MAX_TOOLS = 1024

# No character of a name needs escaping in any model's format for calls.
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


def _pass_if_small(schema: Any, check: ValidatorFunctionWrapHandler) -> Any:
    """Spares a walk over each of hundreds of schemas, most of which are far within the limits."""
    if isinstance(schema, dict) and "type" in schema:
        written = to_json(schema)
        containers = written.count(b"{") + written.count(b"[")
        # The limit on characters counts a space after each comma and colon.
        if containers <= MAX_SCHEMA_DEPTH and 2 * len(written) <= MAX_SOURCE_CHARACTERS:
            return schema
    return check(schema)


Parameters = Annotated[JsonSchema, WrapValidator(_pass_if_small)]


class Function(Wire):
    name: ToolName
    description: str = ""
    parameters: Parameters = {"type": "object", "properties": {}}
    strict: bool | None = Field(None, exclude=True)
    """Arguments are enforced in any case. Only a relay passes it on."""


class Tool(Wire):
    harmless = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function


class FunctionName(Wire):
    name: ToolName


class NamedTool(Wire):
    type: Literal["function"]
    function: FunctionName


class PastFunctionCall(Wire):
    harmless = frozenset({"parsed_arguments"})

    name: ToolName
    arguments: Json[dict[str, Any]] | dict[str, Any] | Literal[""] = ""


class PastToolCall(Wire):
    harmless = frozenset({"index"})

    id: str = ""
    type: Literal["function"] = "function"
    function: PastFunctionCall


class FunctionCall(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict, total=False):
    """`index` is there only in a stream."""

    index: int
    id: str
    type: Literal["function"]
    function: FunctionCall
