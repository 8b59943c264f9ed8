"""How model families write a tool call."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gateway.constraints.layout import JSON, PARAMETER_END, TAGGED_PARAMETERS, Layout

_PARAMETER = re.compile(rf"<parameter=([^\n]*)>\n(.*?){PARAMETER_END}", re.DOTALL)


@dataclass(frozen=True)
class WrittenCall:
    name: str
    arguments: str | dict[str, str]
    """JSON text, or else each parameter's text, which has no type yet."""


@dataclass(frozen=True)
class CallFormat:
    """A call is `before_name`, the name, `after_name`, the arguments and `end`."""

    marker: str | None
    """What shows that a call has begun, before any name does."""
    before_name: str
    after_name: str
    end: str
    layout: Layout = JSON
    separator: str | None = "\n"
    """What goes between calls; None if a turn holds only one."""

    def opening(self, name: str) -> str:
        return self.before_name + name + self.after_name

    def full_triggers(self, names: Sequence[str]) -> list[str]:
        # Without the space, which belongs to the token that follows.
        return [self.opening(name).rstrip(" ") for name in names]

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{self.opening(name)}{self.layout.spell(arguments)}{self.end}"

    def read(self, text: str) -> Iterator[WrittenCall]:
        """The complete calls in a text that follows the grammar, but may be cut short."""
        head = re.compile(f"{re.escape(self.before_name)}(.+?){re.escape(self.after_name)}")
        position = 0
        while opened := head.match(text, position):
            arguments, position = self._read_arguments(text, opened.end())
            if not text.startswith(self.end, position):
                return
            yield WrittenCall(opened[1], arguments)
            position += len(self.end) + len(self.separator or "")

    def _read_arguments(self, text: str, start: int) -> tuple[str | dict[str, str], int]:
        if self.layout.parameter:
            parameters = {}
            while found := _PARAMETER.match(text, start):
                parameters[found[1]], start = found[2], found.end()
            return parameters, start
        try:
            _, end = json.JSONDecoder().raw_decode(text, start)
        except ValueError, RecursionError:
            return "", len(text)
        return text[start:end], end


HERMES = CallFormat("<tool_call>", '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>")
QWEN_TAGS = CallFormat(
    "<tool_call>", "<tool_call>\n<function=", ">\n", "</function>\n</tool_call>", TAGGED_PARAMETERS
)
LLAMA = CallFormat(None, '{"name": "', '", "parameters": ', "}", separator=None)

NATIVE_FORMATS = (HERMES, QWEN_TAGS, LLAMA)
