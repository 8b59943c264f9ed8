"""The symbols of a grammar, and a table of its rules.

A grammar here can say more than EBNF can. A `Machine` counts and remembers, and a `Checked` part
must pass a test once it is complete. A backend gets an outline of those, which allows more, and
the gateway's own parser catches a reply that makes use of the difference.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from gateway.constraints.grammar.characters import Ranges

StateT = TypeVar("StateT", bound=Hashable)
MachineT = TypeVar("MachineT", bound="Machine[Any]")

END = "\ud800"
"""The end of the reply, as a character that no text holds."""


class UnenforceableError(Exception):
    """No grammar that we can write would guarantee this."""


@dataclass(frozen=True, slots=True)
class Rule:
    """A reference to an entry of `Rules`."""

    number: int


@dataclass(frozen=True, slots=True)
class Class:
    """Any one of these characters."""

    ranges: Ranges
    is_printed_negated: bool = False


@dataclass(frozen=True, slots=True)
class Repeat:
    item: "Symbol"
    least: int
    most: int | None


@dataclass(frozen=True, slots=True)
class Choice:
    """A rule with no name, for a machine to make as it runs."""

    options: tuple["Sequence", ...]


@dataclass(frozen=True, slots=True)
class At:
    """Whatever a machine can go on with from one of its states."""

    machine: "Machine[Any]"
    state: Hashable


@dataclass(frozen=True, slots=True)
class Checked:
    """A `body` whose text must pass a check, followed by `then`."""

    body: "Sequence"
    check: "Check"
    then: "Sequence" = ()


Symbol = str | Rule | Class | Repeat | Choice | At | Checked
"""A string stands for itself."""
Sequence = tuple[Symbol, ...]

NOTHING = Choice(())


class Check(ABC):
    """A test of a complete part of a reply. It must pickle and hash."""

    is_costly: ClassVar[bool] = False
    """Whether a request controls its cost, so that it must run in the sandbox."""
    is_trap: ClassVar[bool] = False
    """Whether every text fails. Such a part names a mistake that an outline allows."""

    @property
    def has_exact_retry(self) -> bool:
        """Whether the outline for a retry rules out what failed."""
        return False

    @property
    @abstractmethod
    def demand(self) -> str:
        """What a failing text didn't meet, for an error message."""

    @abstractmethod
    def follow(self, text: str, then: Sequence) -> Sequence | None:
        """What comes after the text, or None if it fails."""


class Machine(ABC, Generic[StateT]):
    """A rule with a state, whose alternatives are worked out when they are needed."""

    @abstractmethod
    def steps(self, state: StateT) -> Iterable[Sequence]:
        """The exact alternatives."""

    def outline(self, state: StateT, *, is_retry: bool) -> Iterable[Sequence] | None:
        """Alternatives with few enough states to print, or None if the steps have that too.

        With `is_retry`, what the model wrote from this state has just failed a check.
        """
        return None


class Rules:
    """A grammar's rules. Equal rules get one number, so equal numbers mean equal languages."""

    def __init__(self) -> None:
        self.bodies: list[tuple[Sequence, ...]] = []
        self._known: dict[Hashable, Any] = {}

    def add(self, *options: Sequence) -> Rule:
        body = tuple(dict.fromkeys(options))
        match body:
            case ((Rule() as only,),):
                return only
        if body not in self._known:
            self._known[body] = self.reserve()
            self.define(self._known[body], *body)
        rule: Rule = self._known[body]
        return rule

    def any_of(self, options: Iterable[Symbol | None]) -> Rule | None:
        """A choice among the options that are not None, or None if there are none."""
        possible = [(option,) for option in options if option is not None]
        return self.add(*possible) if possible else None

    def shared(self, machine: MachineT) -> MachineT:
        """The first machine that was given with the same fields."""
        first: MachineT = self._known.setdefault((type(machine), *vars(machine).values()), machine)
        return first

    def reserve(self) -> Rule:
        """A rule that will refer to itself. Until it is defined, no text matches it."""
        self.bodies.append(())
        return Rule(len(self.bodies) - 1)

    def define(self, rule: Rule, *options: Sequence) -> None:
        self.bodies[rule.number] = options

    def __getstate__(self) -> dict[str, Any]:
        return {"bodies": list(self.bodies), "_known": {}}
