"""The tokens that stand around a document. They are made once a request, and are never cut."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from backends.base import Pair
from backends.vocabulary import shared_length
from schemas.errors import InvalidRequestError, SetupError, first_line

_SENTINELS = {"system": "PROBE0INSTRUCTION", "query": "PROBE0QUERY", "document": "PROBE0DOCUMENT"}


class PlainTokenizer:
    """Reads every text as plain: its own "[SEP]" stays text. Any thread may use it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.is_fast:
            raise SetupError("it needs a tokenizer of the `tokenizers` library")
        self.inner = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.inner.no_truncation()
        self.inner.no_padding()
        self.inner.encode_special_tokens = True

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self.inner.encode_batch_fast(texts, add_special_tokens=False)]

    def cut(self, text: str, tokens: int) -> str:
        offsets = self.inner.encode(text, add_special_tokens=False).offsets
        return text if len(offsets) <= tokens else text[: offsets[tokens - 1][1]]


@dataclass(frozen=True)
class Frame:
    before: Sequence[int]
    after: Sequence[int]
    types: tuple[Sequence[int], int, Sequence[int]] | None = None
    """The token types before, of and after the document, for a model that has them."""
    trail: Sequence[int] = ()
    """Whitespace before `after`. A document's tokens end with it, as a full stop can merge in."""

    def __len__(self) -> int:
        return len(self.before) + len(self.trail) + len(self.after)

    def around(self, document: Sequence[int], *, is_end: bool = True) -> Pair:
        ids = [*self.before, *document, *(() if is_end else self.trail), *self.after]
        if self.types is None:
            return Pair(ids, None)
        before, own, after = self.types
        return Pair(ids, [*before, *[own] * len(document), *after])


class Framer(Protocol):
    @property
    def tokenizer(self) -> PlainTokenizer: ...

    @property
    def takes_instruction(self) -> bool: ...

    def frame(self, query: str, instruction: str) -> Frame: ...

    def documents(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's tokens, as they are inside a frame."""


class PairFramer:
    """The tokenizer's own encoding of two texts, or with no query of one."""

    takes_instruction = False

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: str = "") -> None:
        self.tokenizer = PlainTokenizer(tokenizer)
        self._has_types = "token_type_ids" in tokenizer.model_input_names
        self._prompt = prompt

    def frame(self, query: str | None, instruction: str = "") -> Frame:
        texts = ("a",) if query is None else (self._prompt + query, "a")
        joined = self.tokenizer.inner.encode(*texts)
        places = [at for at, owner in enumerate(joined.sequence_ids) if owner == len(texts) - 1]
        start, end, types = places[0], places[-1] + 1, joined.type_ids
        own = (types[:start], types[start], types[end:]) if self._has_types else None
        return Frame(joined.ids[:start], joined.ids[end:], own)

    def documents(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer.encode(texts)


class TemplateFramer:
    """A chat template whose roles are `system` (the instruction), `query` and `document`."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: str,
        instruction: str = "",
        options: Mapping[str, Any] = {},
    ) -> None:
        self.tokenizer = PlainTokenizer(tokenizer)
        self._chat = tokenizer
        self._lock = threading.Lock()
        self._instruction = instruction
        self._options = {**options, "chat_template": template}
        shown = self._show(_SENTINELS)
        self.shows = {role for role, text in _SENTINELS.items() if text in shown}
        self.takes_instruction = "system" in self.shows
        document = _SENTINELS["document"]
        if shown.count(document) > 1:
            raise SetupError("its chat template shows the document more than once")
        self._trims = self._show(_SENTINELS | {"document": f" {document} "}) == shown
        # A document's first and last tokens depend on the characters beside it.
        before, _, after = shown.partition(document)
        self._lead = before[max(0, len(before.rstrip()) - 1) :]
        self._trail = after[: len(after) - len(after.lstrip())]
        first, second = self.tokenizer.encode([f"{self._lead}{each}{self._trail}" for each in "ab"])
        led, self._trail_tokens = _around_the_difference(first, second)
        # A space before a document belongs to it, whether or not it merged with those two.
        (unspaced,) = self.tokenizer.encode([self._lead.rstrip(" ")])
        self._lead_tokens = led[: shared_length([led, unspaced])]
        self._spaces = len(led) - len(self._lead_tokens)

    def tokens(self, query: str, instruction: str, document: str = "") -> list[int]:
        texts = {"system": instruction or self._instruction, "query": query, "document": document}
        try:
            with self._lock:
                tokens = self._chat.apply_chat_template(
                    _messages(texts),
                    sanitize_control_tokens=True,
                    return_dict=False,
                    tokenizer_kwargs={"verbose": False},
                    **self._options,
                )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequestError(
                f"The model's template failed: {first_line(error)}"
            ) from error
        return cast(list[int], tokens)

    def frame(self, query: str, instruction: str) -> Frame:
        renders = (self.tokens(query, instruction, each) for each in "ab")
        (before, after), trail = _around_the_difference(*renders), self._trail_tokens
        return Frame(before[: len(before) - self._spaces], after[len(trail) :], trail=trail)

    def documents(self, texts: Sequence[str]) -> list[list[int]]:
        bodies = [(text.strip() if self._trims else text) + self._trail for text in texts]
        led = self.tokenizer.encode([self._lead + body for body in bodies])
        start = len(self._lead_tokens)
        return [
            tokens[start:]
            if tokens[:start] == self._lead_tokens
            else self.tokenizer.encode([body])[0]
            for body, tokens in zip(bodies, led, strict=True)
        ]

    def _show(self, texts: Mapping[str, str]) -> str:
        return str(
            self._chat.apply_chat_template(_messages(texts), tokenize=False, **self._options)
        )


def _messages(texts: Mapping[str, str]) -> list[dict[str, str]]:
    """With no instruction there is no system message, and a template uses its own."""
    return [
        {"role": role, "content": text} for role, text in texts.items() if text or role != "system"
    ]


def _around_the_difference(first: list[int], second: list[int]) -> tuple[list[int], list[int]]:
    start = shared_length([first, second])
    end = shared_length([first[start:][::-1], second[start:][::-1]])
    return first[:start], first[len(first) - end :]
