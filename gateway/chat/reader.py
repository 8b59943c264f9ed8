"""From the tokens of a thought or an answer to its text. It does no I/O."""

import codecs
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from backends.base import Token
from backends.vocabulary import Vocabulary
from gateway.chat.stops import Eraser, OpeningFinder, StopFinder


@dataclass(frozen=True, slots=True)
class PlacedToken:
    token: Token
    offset: int
    """Where its text starts in the reply, in characters."""


@dataclass(frozen=True)
class TextRules:
    vocabulary: Vocabulary
    stop_strings: Sequence[str] = ()
    stop_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0
    markers: Sequence[str] = ()
    """These end the text too, but the reply goes on. Whitespace before one is dropped."""
    markers_only_open: bool = False
    marker_tokens: frozenset[int] = frozenset()
    """Tokens that are spelled out, though they may be control tokens, to be found as markers."""
    erased: Sequence[str] = ()
    prefix: str = ""
    """The template's own space before a reply, which is not part of the text."""
    trims_start: bool = False


class TextReader:
    """Releases whole characters only, and the same text however the tokens split it."""

    def __init__(self, rules: TextRules) -> None:
        self.token_count = 0
        self.saw_stop_token = False
        self._rules = rules
        self._has_started = False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._eraser = Eraser(rules.erased)
        # Markers first, so that no stop string matches inside one.
        self._markers = (OpeningFinder if rules.markers_only_open else StopFinder)(rules.markers)
        self._stops = StopFinder(rules.stop_strings)
        self._space = ""
        self._unreleased: deque[PlacedToken] = deque()
        self._decoded = 0
        self._released: float = 0

    @property
    def has_ended(self) -> bool:
        return self.saw_stop_token or bool(self._stops.found or self._markers.found)

    @property
    def marker(self) -> str | None:
        return None if self._stops.found else self._markers.found

    @property
    def unread_bytes(self) -> int:
        """How much of the input's end is a marker, or the beginning of a marker or character."""
        return len((self._markers.held + self._eraser.held).encode() + self._decoder.getstate()[0])

    @property
    def is_at_line_start(self) -> bool:
        return not self._has_started or "\n" in self._space

    def feed(self, token: Token) -> str:
        self.token_count += 1
        rules = self._rules
        if token.id in rules.stop_tokens:
            self.saw_stop_token = True
            return ""
        if token.logprob is not None:
            self._unreleased.append(PlacedToken(token, self._decoded))
        is_marker = token.id in rules.marker_tokens
        data = (
            rules.vocabulary.spellings[token.id] if is_marker else rules.vocabulary.text(token.id)
        )
        return self._read(self._eraser.feed(self._decoder.decode(data)))

    def flush(self) -> str:
        """What was held back in vain. A character that was cut off is dropped."""
        text = ""
        if not (self._stops.found or self._markers.found):
            text += self._read(self._eraser.flush())
        if not (self._stops.found or self._markers.found):
            text += self._release(self._stops.feed(self._markers.flush(), armed=self._may_stop))
        if not self._stops.found:
            text += self._release(self._stops.flush())
        if self.marker is not None:
            return text
        # With no stop string to hide, tokens that have no text go out too.
        self._released = self._released + len(self._space) if self._stops.found else math.inf
        return text + self._space

    def take_tokens(self) -> list[PlacedToken]:
        """The tokens with log-probabilities whose text has been released."""
        tokens = []
        while self._unreleased and self._unreleased[0].offset < self._released:
            tokens.append(self._unreleased.popleft())
        return tokens

    def _read(self, text: str) -> str:
        rules = self._rules
        if text and not self._has_started:
            text = text.lstrip() if rules.trims_start else text.removeprefix(rules.prefix)
            self._has_started = bool(text) or not rules.trims_start
        self._decoded += len(text)
        return self._release(self._stops.feed(self._markers.feed(text), armed=self._may_stop))

    @property
    def _may_stop(self) -> bool:
        return self.token_count > self._rules.min_tokens

    def _release(self, text: str) -> str:
        if self._rules.markers:
            spaced = self._space + text
            text = spaced.rstrip()
            self._space = spaced[len(text) :]
        self._released += len(text)
        return text
