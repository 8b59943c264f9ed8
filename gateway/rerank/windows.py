"""Reads a long document whole, as overlapping windows, unless the caller asks for it to be cut."""

from collections.abc import Iterator, Sequence

from backends.base import Pair
from gateway.rerank.advice import CUT_DOCUMENT, CUT_QUERY, RAISE_TOTAL, SEND_LESS, advised
from gateway.rerank.families import Judge
from schemas.errors import ContextLengthError, TooLargeError
from schemas.rerank import RerankRequest

MAX_CHARACTERS = 1_000_000
MAX_WINDOWS_EACH = 128
MAX_WINDOWS = 20_000
MAX_TOKENS = 2**24
# A template repeats the query for each document, so the size of the body doesn't bound this.
MAX_REQUEST_CHARACTERS = 2**27
# Far above what text needs. It lets a huge text be cut or refused without being tokenised.
MAX_CHARACTERS_PER_TOKEN = 100
# Less than this holds too little of a document to judge it by.
_SMALLEST_WINDOW = 16
# Tokenising takes far more memory than the text, and stops soon after a request passes a limit.
_CHARACTERS_AT_ONCE = 2**18


def too_many_characters(name: str, count: int, limit: int) -> str:
    return f"{name} has {count} characters, which is {count - limit} over the limit of {limit}"


def starts(length: int, room: int) -> list[int]:
    """Where each window starts. Neighbours share a quarter or more, and the last is a full one."""
    last = max(0, length - room)
    return [*range(0, last, room - room // 4), last]


def _parts(sizes: Sequence[int]) -> Iterator[slice]:
    start = total = 0
    for at, size in enumerate(sizes):
        if at > start and total + size > _CHARACTERS_AT_ONCE:
            yield slice(start, at)
            start, total = at, 0
        total += size
    if sizes:
        yield slice(start, None)


class Windows:
    def __init__(self, judge: Judge, request: RerankRequest, query_name: str) -> None:
        self._frame = judge.frame
        self._query_name = query_name
        self._request = request
        # KaLM reads the query apart from the window, and `truncate_prompt_tokens` counts both.
        self._length = request.length(judge.length + judge.query_tokens)
        self._is_shortened = self._length < judge.length + judge.query_tokens
        self._fixed = len(self._frame) + judge.query_tokens
        self._room = self._length - self._fixed
        if self._room < 1:
            raise self._no_room(self._fixed + 1, query_name)
        count = 1 if request.cuts or judge.cuts else request.max_chunks_per_doc
        if request.truncation:
            count = min(count or MAX_WINDOWS_EACH, MAX_WINDOWS_EACH)
        self._clips = request.cuts or request.truncation
        covered = count and self._room + (count - 1) * (self._room - self._room // 4)
        limits = (covered, request.max_tokens_per_doc, request.document_max_length)
        self._limit = min(filter(None, limits), default=None)

    def split(self, texts: Sequence[str], names: Sequence[str]) -> list[list[Pair]]:
        documents: list[list[Pair]] = []
        windows = tokens = 0
        texts = list(map(self._clipped, texts, names, strict=True))
        sizes = [len(text) + self._frame.characters for text in texts]
        things = "characters to read, with the query once for each document"
        self._require(MAX_REQUEST_CHARACTERS, sum(sizes), things, self._query_name, SEND_LESS)
        for part in _parts(sizes):
            encoded = self._frame.encode(texts[part])
            for document, name in zip(encoded, names[part], strict=True):
                documents.append(own := self._windows(document, name))
                windows, tokens = windows + len(own), tokens + sum(len(each.ids) for each in own)
                self._require(MAX_WINDOWS, windows, f"windows up to `{name}`", name, SEND_LESS)
                self._require(MAX_TOKENS, tokens, f"tokens to read up to `{name}`", name, SEND_LESS)
        return documents

    def _clipped(self, text: str, name: str) -> str:
        if self._limit:
            keep = self._limit * MAX_CHARACTERS_PER_TOKEN
            keep = min(keep, MAX_CHARACTERS) if self._clips else keep
            text = self._request.clip(text, keep)
        self._require(MAX_CHARACTERS, len(text), f"characters in `{name}`", name, CUT_DOCUMENT)
        return text

    def _windows(self, tokens: list[int], name: str) -> list[Pair]:
        frame, room = self._frame, self._room
        length = frame.length(tokens)
        kept = min(length, self._limit or length)
        if kept > room < _SMALLEST_WINDOW:
            raise self._no_room(self._fixed + kept, f"{self._query_name} and {name}")
        places = starts(kept, room)
        self._require(MAX_WINDOWS_EACH, len(places), f"windows in `{name}`", name, CUT_DOCUMENT)
        offset, size = length - kept if self._request.keeps_end else 0, min(room, kept)
        return [frame.window(tokens, offset + place, size) for place in places]

    def _no_room(self, needed: int, subject: str) -> ContextLengthError:
        cause = f"{needed} tokens are needed for {subject}, which is {needed - self._length} over"
        advice = RAISE_TOTAL if self._is_shortened else CUT_QUERY
        cause = advised(cause, advice, self._query_name)
        return ContextLengthError(cause, self._length, param=self._query_name)

    def _require(self, limit: int, count: int, things: str, param: str, advice: str) -> None:
        if count > limit:
            cause = (
                f"There are {count} {things}, which is {count - limit} over the limit of {limit}"
            )
            raise TooLargeError(f"{advised(cause, advice, self._query_name)}.", param=param)
