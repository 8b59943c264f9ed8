"""Whose turn it is. Requests take turns, however many sequences each one has."""

from collections import OrderedDict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from itertools import chain

from backends.local.sequences import Sequence


@dataclass(eq=False)
class Party[SequenceT: Sequence]:
    """One request's sequences."""

    waiting: OrderedDict[SequenceT, None] = field(default_factory=OrderedDict)
    running: dict[SequenceT, None] = field(default_factory=dict)

    @property
    def work(self) -> int:
        """Roughly, the tokens that it has yet to read. Siblings share most of theirs."""
        first = next(chain(self.running, self.waiting))
        return first.gap + len(self.waiting)


class Roster[SequenceT: Sequence]:
    def __init__(self) -> None:
        self.parties: dict[object, Party[SequenceT]] = {}
        self.running: dict[SequenceT, None] = {}
        """Both are in order of arrival."""
        self.owed: Party[SequenceT] | None = None
        """It has nothing running and found no room, so it is always tried first."""
        self._awaited: list[SequenceT] = []
        self._favours_small = True

    def add(self, sequence: SequenceT) -> None:
        if sequence.owner not in self.parties:
            self.parties[sequence.owner] = Party()
        self.parties[sequence.owner].waiting[sequence] = None

    def start(self, sequence: SequenceT) -> None:
        party = self.parties[sequence.owner]
        del party.waiting[sequence]
        party.running[sequence] = self.running[sequence] = None
        if party is self.owed:
            self.owed = None

    def stop(self, sequence: SequenceT) -> None:
        party = self.parties[sequence.owner]
        del party.running[sequence], self.running[sequence]
        party.waiting[sequence] = None
        party.waiting.move_to_end(sequence, last=False)

    def remove(self, sequence: SequenceT) -> None:
        if (party := self.parties.get(sequence.owner)) is None:
            return
        for queue in (party.waiting, party.running, self.running):
            queue.pop(sequence, None)
        if not party.waiting and not party.running:
            del self.parties[sequence.owner]
            if party is self.owed:
                self.owed = None

    def turn_away(self, party: Party[SequenceT]) -> bool:
        """Returns whether others may pass it. They may until all that ran before it have ended."""
        if self.owed is None:
            self.owed, self._awaited = party, list(self.running)
        return party is self.owed and any(each in self.running for each in self._awaited)

    def in_turn(self, served: Mapping[SequenceT, object]) -> list[Party[SequenceT]]:
        """The requests that have a sequence which is not yet `served`.

        By turns the oldest come first, so that none starves, and the smallest, so that few wait.
        """
        self._favours_small = not self._favours_small
        unserved = {each.owner for each in self.running if each not in served}
        parties = [
            each for owner, each in self.parties.items() if each.waiting or owner in unserved
        ]
        if self._favours_small:
            parties.sort(key=lambda party: party.work)
        return sorted(parties, key=lambda party: party is not self.owed) if self.owed else parties

    def siblings(self, sequence: SequenceT) -> int:
        return len(self.parties[sequence.owner].running) - 1

    def victim(self, spared: Container[SequenceT] = ()) -> SequenceT:
        """The newest running sequence of the request that has the most."""
        return max(
            (each for each in reversed(self.running) if each not in spared), key=self.siblings
        )
