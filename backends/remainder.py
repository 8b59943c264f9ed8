"""The grammar of what may follow some text.

An engine starts every grammar at its root, so a call that goes on with a constrained reply needs a
grammar of its own. Like llama.cpp's matcher, this keeps one stack of symbols for each open reading.
"""

from collections import defaultdict
from collections.abc import Mapping, Set

from backends.ebnf import (
    Characters,
    Choice,
    Literal,
    Repeat,
    Rule,
    Symbols,
    UnsupportedGrammarError,
)

# An ambiguous grammar has ever more readings, and a left-recursive one has endless ones. So one
# character may visit only so many symbols, and a remainder may have only so many characters.
_LIMIT = 20_000
_LIMIT_PER_CHARACTER = 8

_Stacks = Mapping[Symbols, None]
_Opening = tuple[Literal | Characters | None, Symbols]
"""A symbol that could read the next character, and the stack below it. None reads the end."""


class Rules:
    """A parsed grammar, which all of its replies share."""

    def __init__(self, bodies: Mapping[str, Choice]) -> None:
        self.bodies = bodies
        self.definitions = "\n".join(f"{Rule(name)} ::= {bodies[name].body()}" for name in bodies)
        self.limit = _LIMIT + _LIMIT_PER_CHARACTER * len(self.definitions)


class Remainder:
    """Where one reply stands in its grammar. Any method may raise an UnsupportedGrammarError."""

    def __init__(self, rules: Rules) -> None:
        self.work = 0
        """How many symbols it has visited."""
        self._rules = rules
        self._stacks: _Stacks = {(Rule("root"),): None}
        self._openings = self._open(self._stacks)

    def check_rules(self) -> None:
        """Raises for left recursion in any rule, and not only once a reply has reached it."""
        self._open({(Rule(name),): None for name in self._rules.bodies})

    def read(self, text: str) -> None:
        for character in text:
            self._stacks = _step(self._openings, character)
            if not self._stacks:
                raise UnsupportedGrammarError("the text doesn't match")
            self._openings = self._open(self._stacks)

    def forced(self, most: int) -> str:
        """The start of the text that literals leave no choice about."""
        text, openings = "", self._openings
        while len(text) < most:
            starts = {head.text[0] if isinstance(head, Literal) else "" for head, _ in openings}
            if len(starts) != 1 or not (character := starts.pop()):
                break
            text += character
            openings = self._open(_step(openings, character))
        return text

    def ebnf(self) -> str:
        heads: defaultdict[Symbols, list[Symbols]] = defaultdict(list)
        for stack in self._stacks:
            heads[stack[1:]].append(stack[:1])
        alternatives, size = [], 0
        for rest, own in heads.items():
            start = own[0] if len(own) == 1 else (Choice(tuple(own)),)
            alternatives.append(Choice((start + rest,)).body())
            if (size := size + len(alternatives[-1])) > self._rules.limit:
                raise UnsupportedGrammarError("too many readings")
        return f"root ::= {' | '.join(alternatives)}\n{self._rules.definitions}"

    def ebnf_without(self, banned: Set[str], lead: str) -> str | None:
        """As `ebnf`, after `lead`, less the texts with a banned start. None if none is left."""
        alternatives: dict[Symbols, None] = {}
        pending = [(lead, self._openings, banned)]
        while pending:
            path, openings, texts = pending.pop()
            start: Symbols = (Literal(path),) if path else ()
            firsts = {text[0] for text in texts}
            for head, rest in openings:
                if head is None:
                    alternatives[start] = None
                elif other := head.without(firsts):
                    alternatives[(*start, other, *rest)] = None
            for first in sorted(firsts - texts):
                if stacks := _step(openings, first):
                    tails = {text[1:] for text in texts if text[0] == first}
                    pending.append((path + first, self._open(stacks), tails))
        body = Choice(tuple(alternatives)).body()
        return f"root ::= {body}\n{self._rules.definitions}" if alternatives else None

    def lists(self, text: str) -> bool:
        """Whether the text may come next, with no character of it read by a class."""
        openings = self._openings
        for character in text:
            if any(isinstance(head, Characters) and head.has(character) for head, _ in openings):
                return False
            openings = self._open(_step(openings, character))
        return bool(openings)

    def _open(self, stacks: _Stacks) -> list[_Opening]:
        openings: list[_Opening] = []
        pending, seen = list(reversed(list(stacks))), set()
        limit = self.work + self._rules.limit
        while pending:
            stack = pending.pop()
            self.work += len(stack)
            if self.work > limit:
                raise UnsupportedGrammarError("too many readings")
            if stack in seen:
                continue
            seen.add(stack)
            head, rest = stack[0] if stack else None, stack[1:]
            if isinstance(head, Rule | Choice | Repeat):
                pending += (each + rest for each in reversed(self._expansions(head)))
            else:
                openings.append((head, rest))
        return openings

    def _expansions(self, symbol: Rule | Choice | Repeat) -> tuple[Symbols, ...]:
        if isinstance(symbol, Repeat):
            return symbol.expansions()
        choice = self._rules.bodies[symbol.name] if isinstance(symbol, Rule) else symbol
        return choice.alternatives


def _step(openings: list[_Opening], character: str) -> _Stacks:
    stacks: dict[Symbols, None] = {}
    for head, rest in openings:
        if isinstance(head, Characters) and head.has(character):
            stacks[rest] = None
        elif isinstance(head, Literal) and head.text[0] == character:
            stacks[(Literal(head.text[1:]), *rest) if head.text[1:] else rest] = None
    return stacks
