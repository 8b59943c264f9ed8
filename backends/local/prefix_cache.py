"""Which cache slot holds which token: a trie with one node, and one slot, for each token."""

from collections import OrderedDict
from collections.abc import Iterable

from backends.base import CacheUse

Parent = int | str
"""The slot of the token before, or the cache scope for a sequence's first token."""

_NONE = -1
_GROWTH = 1024


class PrefixCache:
    """A sequence pins only its last slot, which keeps the whole path above it.

    The nodes are lists by slot, and only the trie's forks and tips are in hash tables. With a
    million slots, each garbage collection of node objects, and each growth of a table that held
    them all, would stall every reply.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._tokens: list[int] = []
        self._parents: list[Parent] = []
        self._first_children: list[int] = []
        self._other_children: dict[tuple[Parent, int], int] = {}
        self._child_counts: list[int] = []
        self._pins: list[int] = []
        """The sequences that end at the slot, plus its pinned children. `_NONE` if it is free."""
        self._tips: OrderedDict[int, None] = OrderedDict()
        """Unpinned slots at which sequences have ended, the oldest first. It has every leaf."""
        self._free: list[int] = []
        self._pinned = 0

    @property
    def available(self) -> int:
        """Slots that are free or could be evicted."""
        return self.capacity - self._pinned

    @property
    def use(self) -> CacheUse:
        filled = len(self._pins) - len(self._free)
        return CacheUse(self._pinned, filled - self._pinned, self.capacity - filled)

    def match(self, parent: Parent, tokens: Iterable[int]) -> list[int]:
        """The slots of as many leading tokens as are cached under `parent`."""
        slots = []
        for token in tokens:
            if (slot := self._child(parent, token)) is None:
                break
            slots.append(slot)
            parent = slot
        return slots

    def insert(self, parent: Parent, token: int) -> int | None:
        """Gives the token a slot, and moves the caller's pin from `parent` onto it.

        Returns None, and changes nothing, if the token is cached already or no slot is available.
        """
        is_fork = isinstance(parent, str) or self._child_counts[parent]
        if self._pinned == self.capacity or (is_fork and self._child(parent, token) is not None):
            return None
        if not self._free:
            self._free_a_slot()
        slot = self._free.pop()
        self._tokens[slot], self._parents[slot], self._pins[slot] = token, parent, 1
        self._pinned += 1
        if isinstance(parent, int):
            self._child_counts[parent] += 1
            if self._first_children[parent] == _NONE:
                self._first_children[parent] = slot
                return slot
        self._other_children[parent, token] = slot
        return slot

    def rename(self, slot: int, token: int) -> int:
        """Files the slot under another token, unless a sibling has it. Returns its holder."""
        parent = self._parents[slot]
        if isinstance(parent, str) or self._child_counts[parent] > 1 or not self._is_first(slot):
            if (twin := self._child(parent, token)) is not None:
                return twin
            if not self._is_first(slot):
                del self._other_children[parent, self._tokens[slot]]
                self._other_children[parent, token] = slot
        self._tokens[slot] = token
        return slot

    def prune(self, tip: Parent) -> None:
        """Frees the path above `tip`, as far as nothing else uses or branches from it."""
        while isinstance(tip, int) and self._pins[tip] == self._child_counts[tip] == 0:
            self.forget(tip)
            tip = self._parents[tip]

    def forget(self, slot: int) -> None:
        """Frees a slot that has no pins and no children. It may be free already."""
        if self._pins[slot] == _NONE:
            return
        del self._tips[slot]
        self._pins[slot], parent = _NONE, self._parents[slot]
        self._free.append(slot)
        if not self._is_first(slot):
            del self._other_children[parent, self._tokens[slot]]
        if isinstance(parent, int):
            self._child_counts[parent] -= 1
            if self._first_children[parent] == slot:
                self._first_children[parent] = _NONE
            if self._pins[parent] == self._child_counts[parent] == 0 and parent not in self._tips:
                self._tips[parent] = None  # It was last used with this child.
                self._tips.move_to_end(parent, last=False)

    def pin(self, tip: Parent) -> None:
        pins, parents = self._pins, self._parents
        while isinstance(tip, int):
            pins[tip] += 1
            if pins[tip] > 1:
                return
            self._pinned += 1
            if tip in self._tips:
                del self._tips[tip]
            tip = parents[tip]

    def unpin(self, tip: Parent) -> None:
        pins, parents = self._pins, self._parents
        if isinstance(tip, int) and pins[tip] == 1:
            self._tips[tip] = None
        while isinstance(tip, int):
            pins[tip] -= 1
            if pins[tip]:
                return
            self._pinned -= 1
            tip = parents[tip]

    def _child(self, parent: Parent, token: int) -> int | None:
        if isinstance(parent, int):
            first = self._first_children[parent]
            if first != _NONE and self._tokens[first] == token:
                return first
        return self._other_children.get((parent, token))

    def _is_first(self, slot: int) -> bool:
        parent = self._parents[slot]
        return isinstance(parent, int) and self._first_children[parent] == slot

    def _free_a_slot(self) -> None:
        """Takes slots that were never used, or else evicts the least recently used leaf."""
        used = len(self._pins)
        if count := min(self.capacity - used, _GROWTH):
            for column in (self._tokens, self._parents, self._first_children, self._pins):
                column.extend([_NONE] * count)
            self._child_counts += [0] * count
            self._free += reversed(range(used, used + count))
            return
        while self._child_counts[oldest := next(iter(self._tips))]:
            del self._tips[oldest]  # It comes back when its last child goes.
        self.forget(oldest)
