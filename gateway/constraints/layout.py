"""How a value is written: as JSON, or as the tagged parameters of some models' tool calls."""

import json
from dataclasses import dataclass
from typing import Any

from gateway.constraints.ebnf import Rules, UnenforceableError, literal
from gateway.constraints.text.spelling import JSON_STRING, Spelling


@dataclass(frozen=True)
class Layout:
    strings: Spelling = JSON_STRING
    closer: str = ""
    """What follows a value that is not a string."""
    parameter: str = ""
    """If set, an object has no braces, and this comes before each member's value."""
    members: Layout | None = None

    def spell(self, value: Any) -> str | None:
        if isinstance(value, str):
            return self.strings.of(value)
        if isinstance(value, dict) and self.members:
            spelled = {self.key(name): self.members.spell(each) for name, each in value.items()}
            parts = [key + text for key, text in spelled.items() if text is not None]
            return "".join(parts) if len(parts) == len(value) else None
        return json.dumps(value, ensure_ascii=False) + self.closer

    def spellings(self, value: Any) -> list[str]:
        """Templates write a tagged boolean the way Python does, so models may too."""
        pythonic = [f"{value}{self.closer}"] if self.closer and isinstance(value, bool) else []
        return [text for text in (self.spell(value), *pythonic) if text is not None]

    def key(self, name: str) -> str:
        if self.parameter and "\n" in name:
            raise UnenforceableError("this model's format for calls can't hold a name's line break")
        if self.parameter:
            return self.parameter.format(name=name)
        return json.dumps(name, ensure_ascii=False) + ": "

    def closed(self, rules: Rules, rule: str) -> str:
        return rules.add(f"{rule} {literal(self.closer)}") if self.closer else rule


JSON = Layout()

PARAMETER_END = "\n</parameter>\n"
TAGGED_PARAMETERS = Layout(
    parameter="<parameter={name}>\n",
    members=Layout(Spelling(closer=PARAMETER_END), closer=PARAMETER_END),
)
