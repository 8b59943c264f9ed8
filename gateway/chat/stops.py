"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFinder:
    """The text released is the same however the input is split."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def feed(self, text: str, *, armed: bool = True) -> str:
        """Returns the text that can't be part of a stop string. Unarmed, a match is let pass."""
        seen = len(self._held)
        pending = self._held + text
        # Only matches that end in the new text: earlier ones were let pass.
        starts = {stop: pending.find(stop, max(0, seen - len(stop) + 1)) for stop in self._stops}
        matches = [(start + len(stop), start) for stop, start in starts.items() if start >= 0]
        if armed and matches:
            self.found, self._held = True, ""
            return pending[: min(matches)[1]]
        cut = min((_partial_match(pending, stop) for stop in self._stops), default=len(pending))
        self._held = pending[cut:]
        return pending[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _partial_match(text: str, stop: str) -> int:
    """Where the longest tail of `text` that could still grow into `stop` begins."""
    start = max(0, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
