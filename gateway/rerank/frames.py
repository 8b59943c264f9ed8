"""The tokens that stand around a document. They are never cut."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from transformers import PreTrainedTokenizerBase

from backends.base import Pair
from gateway.rerank.plain import PlainTokenizer, secret
from schemas.errors import InvalidRequestError, SetupError, first_line

_SENTINELS = {role: secret() for role in ("system", "query", "document")}
_PROBES = ("Berlin is big.", "(1) one\n")


@dataclass(frozen=True)
class Frame:
    before: Sequence[int]
    after: Sequence[int]
    encode: Callable[[Sequence[str]], list[list[int]]]
    """Each document, framed and whole. Its edges may merge with `before` and `after`."""
    types: tuple[Sequence[int], int, Sequence[int]] | None = None
    """The token types before, of and after the document, for a model that has them."""
    characters: int = 0
    """How many `encode` tokenises with each document."""

    def __len__(self) -> int:
        return len(self.before) + len(self.after)

    def length(self, whole: Sequence[int]) -> int:
        """The document's share of what `encode` gave."""
        return max(0, len(whole) - len(self))

    def window(self, whole: Sequence[int], start: int, size: int) -> Pair:
        """An edge of the document keeps the frame's tokens as they merged with it."""
        first, end = len(self.before), start + size
        before = whole[:first] if start == 0 else self.before
        after = whole[first + end :] if end == self.length(whole) else self.after
        ids = [*before, *whole[first + start : first + end], *after]
        if self.types is None:
            return Pair(ids, None)
        leading, own, trailing = self.types
        return Pair(ids, [*leading, *[own] * (len(ids) - len(leading) - len(trailing)), *trailing])


class Framer(Protocol):
    @property
    def tokenizer(self) -> PlainTokenizer: ...

    @property
    def takes_instruction(self) -> bool: ...

    def frame(self, query: str, instruction: str) -> Frame: ...


class PairFramer:
    """The tokenizer's own encoding of two texts, or of one."""

    takes_instruction = False

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: str = "") -> None:
        self.tokenizer = PlainTokenizer(tokenizer)
        self._has_types = "token_type_ids" in tokenizer.model_input_names
        self._prompt = self.tokenizer.trusted(prompt)

    def frame(self, query: str, instruction: str = "") -> Frame:
        return self._frame((self._prompt + query, "a"), "")

    def alone(self, prompt: str) -> Frame:
        """For a single text. The prompt is part of the frame, so no cut reaches it."""
        return self._frame(("a",), self.tokenizer.trusted(prompt))

    def _frame(self, texts: tuple[str] | tuple[str, str], lead: str) -> Frame:
        """The last of the texts stands in for a document, which `lead` is put before."""
        joined = self.tokenizer.inner.encode(*texts)
        places = [at for at, owner in enumerate(joined.sequence_ids) if owner == len(texts) - 1]
        start, end, types = places[0], places[-1] + 1, joined.type_ids
        own = (types[:start], types[start], types[end:]) if self._has_types else None
        before, after = self.tokenizer.meant(joined.ids[:start]), joined.ids[end:]

        def encode(documents: Sequence[str]) -> list[list[int]]:
            bodies = self.tokenizer.encode([lead + document for document in documents])
            return [[*before, *body, *after] for body in bodies]

        return Frame([*before, *_leading(self.tokenizer, lead)], after, encode, own, len(lead))


class TemplateFramer:
    """A chat template whose roles are `system` (the instruction), `query` and `document`.

    Each document is rendered and tokenised with all of the template, since tokens can merge
    across its edges in ways that only the tokenizer knows.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: str,
        instruction: str = "",
        options: Mapping[str, Any] = {},
    ) -> None:
        self.tokenizer = PlainTokenizer(tokenizer, template)
        apply: Callable[..., Any] = tokenizer.apply_chat_template
        self._apply = partial(apply, chat_template=template, **options)
        self._instruction = instruction
        shown = self._apply(_messages(**_SENTINELS), tokenize=False)
        self.shows = {role for role, text in _SENTINELS.items() if text in shown}
        self.takes_instruction = "system" in self.shows
        if shown.count(_SENTINELS["document"]) > 1:
            raise SetupError("its chat template shows the document more than once")
        self._verify()

    def encode(self, query: str, instruction: str, documents: Sequence[str]) -> list[list[int]]:
        return self.tokenizer.encode(self._render(query, instruction, documents))

    def frame(self, query: str, instruction: str) -> Frame:
        before, after = self._surroundings(query, instruction)
        return Frame(
            _leading(self.tokenizer, before),
            _trailing(self.tokenizer, after),
            partial(self.encode, query, instruction),
            characters=len(before) + len(after),
        )

    def _surroundings(self, query: str, instruction: str) -> tuple[str, str]:
        (shown,) = self._render(query, instruction, [_SENTINELS["document"]])
        before, _, after = shown.partition(_SENTINELS["document"])
        return before, after

    def _render(self, query: str, instruction: str, documents: Sequence[str]) -> list[str]:
        shielded = self.tokenizer.shielded
        system, query = shielded(instruction) or self._instruction, shielded(query)
        chats = [_messages(system, query, shielded(document)) for document in documents]
        try:
            shown = self._apply(chats, tokenize=False)
        except Exception as error:  # A template is a program, and can raise anything.
            message = f"The model's template failed: {first_line(error)}"
            raise InvalidRequestError(message) from error
        return list(map(self.tokenizer.trusted, shown))

    def _verify(self) -> None:
        query, instruction = "Who lives there?", "Find it."
        before, after = self._surroundings(query, instruction)
        for probe, text in zip(_PROBES, self._render(query, instruction, _PROBES), strict=True):
            if not (text.startswith(before) and text.endswith(after)):
                raise SetupError(
                    "its chat template's own text depends on the document, so a long document "
                    "can't be read in windows"
                )
            stock = self._apply(_messages(instruction, query, probe), return_dict=False)
            if self.tokenizer.encode([text]) != [stock]:
                raise SetupError(
                    "its tokenizer reads its chat template differently once a caller's control "
                    "tokens are kept as text"
                )


def _messages(system: str, query: str, document: str) -> list[dict[str, str]]:
    """With no instruction there is no system message, and a template uses its own."""
    texts = ({"system": system} if system else {}) | {"query": query, "document": document}
    return [{"role": role, "content": text} for role, text in texts.items()]


def _leading(tokenizer: PlainTokenizer, text: str) -> list[int]:
    """A space before a document belongs to its first word."""
    return tokenizer.encode([text.removesuffix(" ")])[0]


def _trailing(tokenizer: PlainTokenizer, text: str) -> list[int]:
    """SentencePiece puts a space before a text, unless something precedes it."""
    for anchor in "1a.":
        alone, joined = tokenizer.encode([anchor, anchor + text])
        if joined[: len(alone)] == alone:
            return joined[len(alone) :]
    return tokenizer.encode([text])[0]
