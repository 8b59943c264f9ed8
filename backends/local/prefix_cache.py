"""Which cache slot holds which token: a trie with one node, and one slot, for each token."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from backends.base import CacheUse

Parent = int | str
"""The slot of the token before, or the cache scope for a sequence's first token."""


@dataclass(slots=True)
class _Node:
    parent: Parent
    token: int
    children: int = 0
    pins: int = 0
    """The sequences that end here, plus the pinned children."""


class PrefixCache:
    """A sequence pins only its last slot, which keeps the whole path above it.

    Slots are unpinned from the tip upwards, so in `_evictable` a child always precedes its
    parent, and the least recently used slot is always a leaf.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._nodes: dict[int, _Node] = {}
        self._children: dict[tuple[Parent, int], int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._forgotten: list[int] = []

    @property
    def available(self) -> int:
        """Slots that are free or could be evicted."""
        return self.capacity - len(self._nodes) + len(self._evictable)

    @property
    def use(self) -> CacheUse:
        filled, reusable = len(self._nodes), len(self._evictable)
        return CacheUse(filled - reusable, reusable, self.capacity - filled)

    def match(self, parent: Parent, tokens: Iterable[int]) -> list[int]:
        """The slots of as many leading tokens as are cached under `parent`."""
        slots = []
        for token in tokens:
            if (slot := self._children.get((parent, token))) is None:
                break
            slots.append(slot)
            parent = slot
        return slots

    def insert(self, parent: Parent, token: int) -> int:
        """Adds a token that isn't cached, and moves the caller's pin from `parent` onto it."""
        if len(self._nodes) == self.capacity:
            self.forget(next(iter(self._evictable)))
        slot = self._forgotten.pop() if self._forgotten else len(self._nodes)
        self._nodes[slot] = _Node(parent, token, pins=1)
        self._children[parent, token] = slot
        if isinstance(parent, int):
            self._nodes[parent].children += 1
        return slot

    def prune(self, tip: Parent) -> None:
        """Frees the path above `tip`, as far as nothing else uses or branches from it."""
        while tip in self._evictable and not (node := self._nodes[int(tip)]).children:
            self.forget(int(tip))
            tip = node.parent

    def forget(self, slot: int) -> None:
        """Frees a slot that has no pins and no children."""
        del self._evictable[slot]
        node = self._nodes.pop(slot)
        del self._children[node.parent, node.token]
        if isinstance(node.parent, int):
            self._nodes[node.parent].children -= 1
        self._forgotten.append(slot)

    def pin(self, tip: Parent) -> None:
        while isinstance(tip, int):
            node = self._nodes[tip]
            node.pins += 1
            if node.pins > 1:
                return
            del self._evictable[tip]
            tip = node.parent

    def unpin(self, tip: Parent) -> None:
        while isinstance(tip, int):
            node = self._nodes[tip]
            node.pins -= 1
            if node.pins:
                return
            self._evictable[tip] = None
            tip = node.parent
