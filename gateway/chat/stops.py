"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFinder:
    """The text released is the same however the input is split."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.found: str | None = None
        self.held = ""
        """What might become a stop string; once one is found, that and whatever followed."""

    def feed(self, text: str, *, armed: bool = True) -> str:
        """Returns the text that can't be part of a stop string. Unarmed, a match is let pass."""
        seen = len(self.held)
        pending = self.held + text
        # Only matches that end in the new text: earlier ones were let pass.
        starts = {stop: pending.find(stop, max(0, seen - len(stop) + 1)) for stop in self._stops}
        matches = [(start + len(stop), start, stop) for stop, start in starts.items() if start >= 0]
        if armed and matches:
            _, cut, self.found = min(matches)
        else:
            cut = min((_partial_match(pending, stop) for stop in self._stops), default=len(pending))
        self.held = pending[cut:]
        return pending[:cut]

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held


class OpeningFinder(StopFinder):
    """Finds a string only at the very start."""

    def feed(self, text: str, *, armed: bool = True) -> str:
        self.held += text
        self.found = next((stop for stop in self._stops if self.held.startswith(stop)), None)
        if self.found or any(stop.startswith(self.held) for stop in self._stops):
            return ""
        self._stops = ()
        return self.flush()


class Eraser(StopFinder):
    """Leaves the strings out, and goes on."""

    def feed(self, text: str, *, armed: bool = True) -> str:
        kept = super().feed(text)
        while (found := self.found) is not None:
            self.found = None
            kept += super().feed(self.flush().removeprefix(found))
        return kept


def _partial_match(text: str, stop: str) -> int:
    """Where the longest tail of `text` that could still grow into `stop` begins."""
    start = max(0, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
