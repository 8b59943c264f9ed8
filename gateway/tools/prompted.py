"""Tools for a model whose template knows of none: they are described, and recorded, as text."""

import hashlib
import json
import threading
from collections.abc import Sequence
from typing import Any

from cachetools import LRUCache, cached
from pydantic_core import to_json

from backends.tickets import current_ticket
from gateway.tools.formats import HERMES

Messages = list[dict[str, Any]]

_CACHED_CHARACTERS = 2**22

_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write exactly:
<tool_call>
{{"name": "the tool's name", "arguments": {{...}}}}
</tool_call>
Its result will come in the next message. If you need no tool, answer directly."""


def with_tools_as_text(
    messages: Messages, tools: Sequence[dict[str, Any]], *, has_system_role: bool
) -> Messages:
    plain: Messages = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] != "tool":
            plain.append(_with_calls_as_text(message))
            continue
        result = f"<tool_response>\n{_inert(message['content'])}\n</tool_response>"
        if before.get("role") == "tool":
            plain[-1]["content"] += f"\n{result}"
        else:
            plain.append({"role": "user", "content": result})
    if not tools:
        return plain
    text = _instructions(tools)
    first, *rest = plain
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if has_system_role:
        return [{"role": "system", "content": text}, *plain]
    if isinstance(parts := first["content"], list):
        return [first | {"content": [{"type": "text", "text": f"{text}\n\n"}, *parts]}, *rest]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def _cache_key(tools: Sequence[dict[str, Any]]) -> tuple[str, bytes]:
    return current_ticket().tenant, hashlib.sha256(to_json(tools)).digest()


@cached(LRUCache(_CACHED_CHARACTERS, len), _cache_key, threading.Lock())
def _instructions(tools: Sequence[dict[str, Any]]) -> str:
    """The text that describes the tools. Hundreds of them take milliseconds to write out."""
    return _INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    if not (functions := [call["function"] for call in message.get("tool_calls", ())]):
        return message
    calls = [
        HERMES.opening(each["name"]) + _json(each["arguments"]) + HERMES.end for each in functions
    ]
    content = "\n".join(filter(None, [message["content"], *calls]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {
        "content": content
    }


def _json(value: Any) -> str:
    return _inert(json.dumps(value, ensure_ascii=False))


def _inert(text: str) -> str:
    """Text from a tool can't close its block or open another. In JSON, it still means the same."""
    return text.replace("<tool_", "\\u003ctool_").replace("</tool_", "\\u003c/tool_")
