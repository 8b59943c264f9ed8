"""Tokenises conversations that have tools, whose long list is the same from turn to turn."""

import hashlib
import re
from array import array
from collections.abc import Iterator
from typing import Any

from cachetools import LRUCache
from pydantic_core import to_json
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _CONTROL_TOKEN_END, _CONTROL_TOKEN_START

from gateway.tools.prompted import Messages

_SHORTEST_CACHED_CHARACTERS = 2048
_CACHED_TOKENS = 2**22


class ToolPromptEncoder:
    """Gives the tokens of `apply_chat_template` with `sanitize_control_tokens`, but sooner.

    A tokenizer treats the text between two control tokens on its own, so the tokens of each long
    stretch are cached. It shares its tokenizer, so callers must take turns.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        added = [each for each in tokenizer.added_tokens_decoder.values() if each.content.strip()]
        texts = sorted((each.content for each in added), key=len, reverse=True)
        self._added_token = re.compile("|".join(map(re.escape, texts)) or "(?!)")
        escaped = (re.escape(to_json(text)[1:-1]) for text in texts)
        self._added_token_in_json = re.compile(b"|".join(escaped) or b"(?!)")
        # Whether the others match, or what they take in, depends on the text before them.
        self._boundaries = {
            each.content
            for each in added
            if tokenizer.is_fast and not (each.lstrip or each.single_word or each.normalized)
        }
        self._cache: LRUCache[tuple[object, bytes], array[int]] = LRUCache(_CACHED_TOKENS, len)

    def is_plain(self, written: bytes) -> bool:
        """Whether JSON text holds nothing that could pass for a control token."""
        marks = (_CONTROL_TOKEN_START.encode(), _CONTROL_TOKEN_END.encode())
        return not (self._added_token_in_json.search(written) or any(m in written for m in marks))

    def encode(self, scope: object, messages: Messages, /, **options: Any) -> list[int]:
        """The prompt's tokens. Cached ones are shared only within a scope, and with None, never."""
        tokenizer, tools = self._tokenizer, options.pop("tools")
        # transformers takes longer to visit each string of a schema than to render them all.
        unsafe = tools if tools and not self.is_plain(to_json(tools)) else None
        (messages,), marked, _, options = tokenizer._mark_chat_inputs(
            tokenizer.get_chat_template(None, tools), [messages], unsafe, None, options, True, False
        )
        text = tokenizer.apply_chat_template(
            messages, tools=marked or tools, tokenize=False, **options
        )
        tokens: list[int] = []
        for stretch, is_long in self._stretches(str(text)):
            tokens += self._cached(stretch, scope) if is_long and scope else self._encode(stretch)
        return tokens

    def _stretches(self, text: str) -> Iterator[tuple[str, bool]]:
        """Each long stretch alone, and the short ones between them joined."""
        starts = [
            found.start()
            for found in self._added_token.finditer(text)
            if found[0] in self._boundaries
            and not text.endswith(_CONTROL_TOKEN_START, 0, found.start())
        ]
        done = 0
        for start, end in zip([0, *starts], [*starts, len(text)], strict=True):
            if end - start >= _SHORTEST_CACHED_CHARACTERS:
                yield text[done:start], False
                yield text[start:end], True
                done = end
        yield text[done:], False

    def _cached(self, text: str, scope: object) -> array[int]:
        key = scope, hashlib.sha256(text.encode()).digest()
        if (tokens := self._cache.get(key)) is None:
            tokens = array("i", self._encode(text))
            if len(tokens) <= _CACHED_TOKENS:
                self._cache[key] = tokens
        return tokens

    def _encode(self, text: str) -> list[int]:
        if not text:
            return []
        encoded = self._tokenizer(
            text,
            add_special_tokens=False,
            sanitize_control_tokens=True,
            return_attention_mask=False,
            verbose=False,
        )
        return list(encoded["input_ids"])
