"""An Earley parser that reads a reply one character at a time.

An item is what is left of an alternative, with the frame that it returns to. A symbol at the end
of an alternative reuses that frame, so a right-recursive rule costs the same at every character.
Items never change, so going back in the text is only a matter of having kept them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from gateway.constraints.grammar.characters import holds
from gateway.constraints.grammar.rules import (
    END,
    At,
    Checked,
    Choice,
    Class,
    Repeat,
    Rule,
    Rules,
    Sequence,
    Symbol,
    UnenforceableError,
)

_MAX_ITEMS = 200_000


@dataclass(eq=False)
class Frame:
    """One use of a symbol, which began at `start`."""

    start: int
    checked: Checked | None = None
    callers: list["Item"] = field(default_factory=list)

    @cached_property
    def unchecked_from(self) -> float:
        """Where the outermost part begins that is around this one and still awaits its check."""
        own = self.start if self.checked else float("inf")
        return min([own, *(frame.unchecked_from for _, frame in self.callers)])


Item = tuple[Sequence, Frame]
Judge = Callable[[Checked, int], Sequence | None]
"""Runs a part's check on the text from a position up to the current one."""


@dataclass(frozen=True)
class Expansion:
    items: list[Item]
    """Each starts with a string or a class."""
    failed: list[Frame]
    """The parts that ended here and failed their checks."""


def first_items(root: Symbol) -> list[Item]:
    return [((root, END), Frame(0))]


def scan(items: Iterable[Item], character: str) -> list[Item]:
    """Moves the items of an expansion past the character, and drops those that don't take it."""
    code, moved = ord(character), []
    for rest, frame in items:
        head = rest[0]
        if isinstance(head, Class):
            if holds(head.ranges, code):
                moved.append((rest[1:], frame))
        elif isinstance(head, str) and head[0] == character:
            moved.append(((head[1:], *rest[1:]), frame))
    return moved


def expand(
    rules: Rules,
    items: Iterable[Item],
    position: int,
    judge: Judge | None,
    *,
    is_retry: bool = False,
) -> Expansion:
    """Rewrites items until each starts with a character. With no judge, it follows the outlines."""
    result, pending = Expansion([], []), list(items)[::-1]
    frames: dict[Symbol, Frame] = {}
    reused: set[tuple[Symbol, Frame]] = set()
    ended: dict[Frame, Sequence | None] = {}
    for _ in range(_MAX_ITEMS):
        if not pending:
            return result
        rest, frame = pending.pop()
        if not rest:
            if frame not in ended:
                ended[frame] = then = _sequel(frame, judge)
                if then is None:
                    result.failed.append(frame)
                else:
                    pending += [(then + after, caller) for after, caller in frame.callers]
            continue
        head, after = rest[0], rest[1:]
        if head == "":
            pending.append((after, frame))
            continue
        if isinstance(head, str | Class):
            result.items.append((rest, frame))
            continue
        if not after and not isinstance(head, Checked):
            is_new = (head, frame) not in reused
            reused.add((head, frame))
        else:
            if is_new := head not in frames:
                frames[head] = Frame(position, head if isinstance(head, Checked) else None)
            caller, frame = frame, frames[head]
            frame.callers.append((after, caller))
            if (then := ended.get(frame)) is not None:  # It has already matched the empty text.
                pending.append((then + after, caller))
        if is_new:
            options = _options(rules, head, is_exact=judge is not None, is_retry=is_retry)
            pending += reversed([(option, frame) for option in options])
    raise UnenforceableError("it is too ambiguous to follow")


def _sequel(frame: Frame, judge: Judge | None) -> Sequence | None:
    if (checked := frame.checked) is None:
        return ()
    if judge is None:
        return None if checked.check.is_trap else checked.then
    return judge(checked, frame.start)


def _options(rules: Rules, symbol: Symbol, *, is_exact: bool, is_retry: bool) -> Iterable[Sequence]:
    match symbol:
        case Rule(number):
            return rules.bodies[number]
        case At(machine, state):
            outline = None if is_exact else machine.outline(state, is_retry=is_retry)
            return machine.steps(state) if outline is None else outline
        case Repeat(item, least, most):
            more = (item, Repeat(item, max(least - 1, 0), most and most - 1))
            return [*[()] * (least == 0), *[more] * (most != 0)]
        case Choice(options):
            return options
        case Checked(body):
            return [body]
    return [(symbol,)]
