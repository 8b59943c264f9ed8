"""Prints rules as EBNF, in the subset that xgrammar and llama.cpp both read."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from gateway.constraints.grammar.characters import Ranges, complement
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
)


@dataclass(frozen=True)
class Printed:
    ebnf: str
    is_exact: bool
    """If not, the EBNF allows more than the rules do."""
    has_costly_checks: bool


def literal(text: str) -> str:
    # A JSON string is also an EBNF literal, so no text can escape its quotes.
    return json.dumps(text, ensure_ascii=False)


def character_class(ranges: Ranges, *, negated: bool = False) -> str:
    spans = (_escape(low) + (f"-{_escape(high)}" if high > low else "") for low, high in ranges)
    return f"[{'^' * negated}{''.join(spans)}]"


def _escape(code: int) -> str:
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def printed(rules: Rules, root: Symbol) -> Printed | None:
    """The grammar of `root`, without the parts that no text completes. None if that is all."""
    printer = _Printer(rules)
    printer.number(Choice(((root,),)))
    for symbol in printer.symbols:  # The list grows as rules are found.
        printer.bodies.append([printer.numbered(each) for each in printer.options(symbol)])
    printer.find_productive()
    if 0 not in printer.productive:
        return None
    return Printed(printer.text(), printer.is_exact, printer.has_costly_checks)


class _Printer:
    """Gives each symbol that needs a rule of its own a number in a new table."""

    def __init__(self, rules: Rules) -> None:
        self.symbols: list[Symbol] = []
        self.bodies: list[list[Sequence]] = []
        self.productive: set[int] = set()
        self.is_exact, self.has_costly_checks = True, False
        self._rules = rules
        self._numbers: dict[Symbol, Rule] = {}

    def number(self, symbol: Symbol) -> Rule:
        if symbol not in self._numbers:
            self._numbers[symbol] = Rule(len(self.symbols))
            self.symbols.append(symbol)
        return self._numbers[symbol]

    def options(self, symbol: Symbol) -> Iterable[Sequence]:
        match symbol:
            case Rule(number):
                return self._rules.bodies[number]
            case Choice(options):
                return options
            case At(machine, state):
                outline = machine.outline(state, is_retry=False)
                self.is_exact &= outline is None
                return machine.steps(state) if outline is None else outline
        return [(symbol,)]

    def numbered(self, sequence: Sequence) -> Sequence:
        parts: list[Symbol] = []
        for symbol in sequence:
            match symbol:
                case Checked(_, check) if check.is_trap:
                    parts.append(self.number(Choice(())))
                case Checked(body, check, then):
                    self.is_exact = False
                    self.has_costly_checks |= check.is_costly
                    parts += self.numbered(body + then)
                case Repeat(item, least, most):
                    inner = item if isinstance(item, Class) and item.ranges else self.number(item)
                    parts += [Repeat(inner, least, most)] * (most != 0)
                case str() if parts and isinstance(parts[-1], str):
                    parts[-1] += symbol
                case Class(()):
                    parts.append(self.number(Choice(())))
                case _:
                    parts.append(symbol if isinstance(symbol, str | Class) else self.number(symbol))
        return tuple(parts)

    def find_productive(self) -> None:
        waiting: defaultdict[int, list[tuple[int, set[int]]]] = defaultdict(list)
        ready = []
        for number, body in enumerate(self.bodies):
            for needs in map(_needed, body):
                ready += [number] * (not needs)
                for needed in needs:
                    waiting[needed].append((number, needs))
        for found in ready:
            self.productive.add(found)
            for number, needs in waiting.pop(found, ()):
                needs.remove(found)
                ready += [number] * (not needs)

    def text(self) -> str:
        names, order, lines = {0: "root"}, [0], []

        def spell(symbol: Symbol) -> str:
            match symbol:
                case Class(ranges, is_negated):
                    shown = complement(ranges) if is_negated else ranges
                    return character_class(shown, negated=is_negated)
                case Repeat(Rule(number)) if number not in self.productive:
                    return '""'
                case Repeat(item, least, most):
                    shorthand = {(1, 1): "", (0, 1): "?", (0, None): "*", (1, None): "+"}
                    return spell(item) + shorthand.get((least, most), f"{{{least},{most or ''}}}")
                case Rule(number):
                    if number not in names:
                        names[number] = f"r{len(names)}"
                        order.append(number)
                    return names[number]
            return literal(str(symbol).removesuffix(END))

        for number in order:
            options = (each for each in self.bodies[number] if _needed(each) <= self.productive)
            spelled = dict.fromkeys(" ".join(map(spell, each)) or '""' for each in options)
            lines.append(f"{names[number]} ::= {' | '.join(spelled)}")
        return "\n".join(lines)


def _needed(sequence: Sequence) -> set[int]:
    """The rules that must match some text for the sequence to."""
    symbols = (each.item if isinstance(each, Repeat) and each.least else each for each in sequence)
    return {symbol.number for symbol in symbols if isinstance(symbol, Rule)}
