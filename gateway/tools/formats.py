"""How model families write a tool call."""

import json
import re
from dataclasses import dataclass
from typing import Any

from gateway.constraints.layout import JSON, PARAMETER_END, TAGGED_PARAMETERS, Layout

_PARAMETER = re.compile(rf"<parameter=([^\n]*)>\n(.*?){PARAMETER_END}", re.DOTALL)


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

    def head(self, name: str) -> str:
        """A call's opening, up to the token boundary before its arguments.

        A space at the opening's end is left out, because it starts the next token, as in ` {"`.
        """
        return self.opening(name).rstrip(" ")

    @property
    def gap(self) -> str:
        """What lies between a call's head and its arguments."""
        return self.opening("").removeprefix(self.head(""))

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{self.opening(name)}{self.layout.spell(arguments)}{self.end}"

    def read_name(self, head: str) -> str:
        after_name = self.after_name.removesuffix(self.gap)
        return head.removeprefix(self.before_name).removesuffix(after_name)

    def whole_arguments(self, text: str) -> str | None:
        """The arguments that a text starts with, or None if it stops before the call's end."""
        position = 0
        if self.layout.parameter:
            while found := _PARAMETER.match(text, position):
                position = found.end()
        else:
            try:
                _, position = json.JSONDecoder().raw_decode(text)
            except ValueError, RecursionError:
                return None
        return text[:position] if text.startswith(self.end, position) else None

    def read_arguments(self, text: str) -> str | dict[str, str]:
        """JSON text as it is, or else each tagged parameter's text, which has no type yet."""
        return dict(_PARAMETER.findall(text)) if self.layout.parameter else text


HERMES = CallFormat("<tool_call>", '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>")
QWEN_TAGS = CallFormat(
    "<tool_call>", "<tool_call>\n<function=", ">\n", "</function>\n</tool_call>", TAGGED_PARAMETERS
)
LLAMA = CallFormat(None, '{"name": "', '", "parameters": ', "}", separator=None)

NATIVE_FORMATS = (HERMES, QWEN_TAGS, LLAMA)
