"""A model's constraints as grammars, written in the sandbox and cached."""

import json
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache, cached

from backends.sandbox import Sandbox
from backends.tickets import current_ticket
from gateway.constraints.ebnf import Loose, Rules, UnenforceableError, character_class, literal
from gateway.constraints.json_grammar import schema_rule
from gateway.constraints.text.characters import EVERYTHING
from gateway.constraints.text.patterns import parse
from gateway.constraints.text.spelling import Spelling
from gateway.constraints.text.texts import Text, text_rule
from gateway.constraints.validation import validator
from schemas.errors import InvalidRequestError

_CACHE_CHARACTERS = 16 * 2**20
# A literal, a class or a comment: where the rest of the syntax doesn't apply.
_VERBATIM = r"""("(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#.*)"""
_ROOT = re.compile(rf"{_VERBATIM}|(?<![\w.-])root(?![\w.-])")
_ANY_CHARACTER = re.compile(rf"{_VERBATIM}|(?<![\w.-])\.")
_EMPTY_ALTERNATIVE = re.compile(
    rf"{_VERBATIM}|(::=|[(|])(?=(?:\s|#.*)*+(?:[|)]|\Z|[\w.-]++\s*::=))"
)
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|.)")


@dataclass(frozen=True)
class _Written:
    result: Any
    size: int


class ConstraintCompiler:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        cache: LRUCache[object, _Written] = LRUCache(_CACHE_CHARACTERS, lambda entry: entry.size)
        self._cached = cached(cache, condition=threading.Condition())(self._write)

    async def written[T](self, write: Callable[[Any], T], source: Any, param: str) -> T:
        """`source` is JSON data, which `write` turns into EBNF and what goes with it."""
        key = write, json.dumps(source), current_ticket().tenant
        try:
            result: T = (await self._sandbox.offload(self._cached, *key)).result
        except (UnenforceableError, InvalidRequestError) as error:
            raise InvalidRequestError(f"`{param}`: {error}", param=param) from error
        return result

    async def run[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """For validation, whose cost a schema controls too."""
        return await self._sandbox.offload(self._sandbox.call, function, *arguments)

    def _write(self, write: Callable[[Any], object], source: str, _tenant: str) -> _Written:
        result = self._sandbox.call(write, json.loads(source))
        return _Written(result, len(str(result)) + len(source))


def choice_ebnf(options: Sequence[str]) -> str:
    return f"root ::= {' | '.join(map(literal, dict.fromkeys(options)))}"


def from_gbnf(text: str) -> str:
    """Unlike xgrammar, llama.cpp has `.`, two-digit hex escapes and empty alternatives."""
    text = _EMPTY_ALTERNATIVE.sub(lambda found: found[1] or f'{found[2]} ""', text)
    text = _ESCAPE.sub(lambda found: rf"\u00{found[1]}" if found[1] else found[0], text)
    return _ANY_CHARACTER.sub(lambda found: found[1] or character_class(EVERYTHING), text)


def regex_ebnf(pattern: str) -> str:
    rules = Rules()
    try:
        rule = text_rule(rules, Text((parse(pattern, whole=True),)), Spelling())
    except UnenforceableError as error:
        raise UnenforceableError(f"the expression can't be enforced: {error}") from error
    if rule is None:
        raise UnenforceableError("no text matches the expression")
    return rules.text(rule)


def guarded_ebnf(schema: Any) -> tuple[str, Loose]:
    """A schema's grammar, and the ways in which it allows more than the schema does."""
    rules = Rules(is_guarded=True)
    validator(schema)
    return rules.text(schema_rule(rules, schema)), rules.loose


def with_prefix_and_others(ebnf: str, prefix: str, others: Sequence[str]) -> str:
    """The grammar's texts after `prefix`, and the `others` as they are."""
    if not prefix and not others:
        return ebnf
    renamed = _ROOT.sub(lambda found: found[1] or "given-root", ebnf)
    options = [f"{literal(prefix)} given-root", *map(literal, others)]
    return f"root ::= {' | '.join(options)}\n{renamed}"
