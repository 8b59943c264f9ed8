"""The grammar of what may follow the start of a reply.

Backends take a grammar only at its beginning. So a reply that is taken back in part goes on under
a new grammar, which also leaves out what has been tried there.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from gateway.constraints.grammar.characters import ranges_of, without
from gateway.constraints.grammar.ebnf import printed
from gateway.constraints.grammar.guard import Guard
from gateway.constraints.grammar.parser import Frame, Item, expand, scan
from gateway.constraints.grammar.rules import Class, Rule, Rules, Sequence, Symbol


@dataclass(frozen=True)
class Restart:
    text: str
    """The reply as far as it stands."""
    lead: int = 0
    """How many of its last characters are to be written again, since their token was dropped."""
    dead_ends: Collection[str] = ()
    """Texts that the rest must not start with."""
    is_retry: bool = False
    """Whether a part that begins right after the text has failed its check."""


def remainder(rules: Rules, root: Symbol, restart: Restart) -> str | None:
    """The EBNF of the lead and the rest, or None if nothing is left to try. It adds to `rules`."""
    guard = Guard(rules, root)
    guard.feed(restart.text)
    writer, items = _Writer(rules, restart.is_retry), guard.items[-1]
    # Each character that is spelled out here can cost the backend a pass over its vocabulary.
    dead_ends = [text for text in restart.dead_ends if writer.allows(items, text)]
    lead = restart.text[len(restart.text) - restart.lead :]
    grammar = printed(rules, rules.add((lead, writer.avoiding(items, dead_ends))))
    return grammar and grammar.ebnf


class _Writer:
    def __init__(self, rules: Rules, is_retry: bool) -> None:
        self._rules, self._is_retry = rules, is_retry
        self._returns: dict[Frame, Rule] = {}

    def allows(self, items: list[Item], text: str) -> bool:
        for depth, character in enumerate(text):
            items = scan(self._expanded(items, depth), character)
        return bool(items)

    def avoiding(self, items: list[Item], dead_ends: Collection[str], depth: int = 0) -> Rule:
        """The items' texts, less those that start with a dead end."""
        items = self._expanded(items, depth)
        tails: defaultdict[str, list[str]] = defaultdict(list)
        for text in dead_ends:
            tails[text[0]].append(text[1:])
        options: list[Sequence] = [
            (character, self.avoiding(scan(items, character), rests, depth + 1))
            for character, rests in tails.items()
            if "" not in rests
        ]
        for (head, *rest), frame in items:
            if isinstance(head, Class):
                head = Class(without(head.ranges, ranges_of(tails)))
            elif str(head)[0] in tails:
                continue
            options.append((head, *rest, self._return(frame)))
        return self._rules.add(*options)

    def _expanded(self, items: list[Item], depth: int) -> list[Item]:
        return expand(self._rules, items, depth, None, is_retry=self._is_retry and not depth).items

    def _return(self, frame: Frame) -> Rule:
        """What follows once the frame's symbol is complete."""
        if frame not in self._returns:
            self._returns[frame] = rule = self._rules.reserve()
            then = frame.checked.then if frame.checked else ()
            options = [(*then, *rest, self._return(caller)) for rest, caller in frame.callers]
            if not (frame.checked and frame.checked.check.is_trap):
                self._rules.define(rule, *(options or [()]))
        return self._returns[frame]
