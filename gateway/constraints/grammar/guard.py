"""Holds a reply to a grammar's exact rules, where a backend has only their outline."""

from collections.abc import Callable
from dataclasses import dataclass

from gateway.constraints.grammar.parser import Expansion, Frame, expand, first_items, scan
from gateway.constraints.grammar.rules import Check, Checked, Class, Rules, Sequence, Symbol


@dataclass(frozen=True)
class Fault:
    """The text from `start` up to and including the character at `position` is invalid."""

    start: int
    position: int
    check: Check | None = None
    """The check that failed. With none, only the character at `position` is wrong."""
    owner: Frame | None = None
    """Equal for the failures within one object or array."""


class Guard:
    """A reply's text so far, which some valid reply starts with. It does no I/O of its own."""

    def __init__(
        self,
        rules: Rules,
        root: Symbol,
        run: Callable[[Check, str, Sequence], Sequence | None] | None = None,
    ) -> None:
        """Costly checks go to `run`, if it is given."""
        self._rules, self._run = rules, run
        self._characters: list[str] = []
        self.items = [first_items(root)]
        """For each position, the items that reached it."""
        self._expansions = [self._expand()]

    def __len__(self) -> int:
        return len(self._characters)

    def text(self, start: int = 0) -> str:
        return "".join(self._characters[start:])

    @property
    def settled(self) -> int:
        """The length of the text that no fault can reach back into."""
        here = self._expansions[-1]
        frames = {*here.failed, *(frame for _, frame in here.items)}
        return int(min([len(self), *(frame.unchecked_from for frame in frames)]))

    def feed(self, text: str) -> Fault | None:
        """Takes characters until one is invalid."""
        for character in text:
            position, here = len(self), self._expansions[-1]
            if not (moved := scan(here.items, character)):
                return _fault(here, position)
            self._characters.append(character)
            self.items.append(moved)
            self._expansions.append(after := self._expand())
            if after.failed and not after.items:
                return _fault(after, position)
        return None

    def rewind(self, length: int) -> None:
        del self._characters[length:], self.items[length + 1 :], self._expansions[length + 1 :]

    def has_choice(self, position: int) -> bool:
        """Whether more than one character could stand at the position."""
        heads = (
            rest[0]
            for rest, frame in self._expansions[position].items
            if not (frame.checked and frame.checked.check.is_trap)
        )
        ranges = {
            span
            for head in heads
            for span in (head.ranges if isinstance(head, Class) else [(ord(str(head)[0]),) * 2])
        }
        return len({code for span in ranges for code in span}) > 1

    def _expand(self) -> Expansion:
        return expand(self._rules, self.items[-1], len(self), self._judge)

    def _judge(self, checked: Checked, start: int) -> Sequence | None:
        check, text = checked.check, self.text(start)
        if check.is_costly and self._run:
            return self._run(check, text, checked.then)
        return check.follow(text, checked.then)


def _fault(expansion: Expansion, position: int) -> Fault:
    if not expansion.failed:
        return Fault(position, position)
    frame = min(expansion.failed, key=lambda each: each.start)
    return Fault(frame.start, position, frame.checked and frame.checked.check, frame.callers[0][1])
