"""Rules for JSON numbers within bounds. Every run of digits is finite, so a weak model ends it."""

import math
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction

from gateway.constraints.ebnf import Rules, UnenforceableError

_MAX_WHOLE_DIGITS = 19
_DECIMALS = 9
_MAX_DECIMALS = 30
_MAX_STATES = 4000

_WHOLE = f'"-"? ("0" | [1-9] [0-9]{{0,{_MAX_WHOLE_DIGITS - 1}}})'
_ANY_NUMBER = f'{_WHOLE} ("." [0-9]{{1,17}})? ([eE] [+\\u002d]? [0-9] [0-9]?)?'


@dataclass(frozen=True)
class Bound:
    value: Fraction
    is_exclusive: bool


@dataclass(frozen=True)
class Number:
    lower: tuple[Bound, ...] = ()
    upper: tuple[Bound, ...] = ()
    divisors: tuple[Fraction, ...] = ()


def number_rule(rules: Rules, number: Number) -> str | None:
    """None if no number fits."""
    if not number.lower and not number.upper and set(number.divisors) <= {1}:
        return rules.add(_WHOLE if number.divisors else _ANY_NUMBER)

    # From here on, a number is an integer count of its last decimal place.
    if number.divisors:
        decimals = min(map(_decimals, number.divisors))
    else:
        bounds = (_decimals(bound.value) + 2 for bound in number.lower + number.upper)
        decimals = min(max(_DECIMALS, *bounds), _MAX_DECIMALS)
    scale = 10**decimals
    step = math.lcm(*((divisor * scale).numerator for divisor in number.divisors))
    lows = [_least_above(each.value * scale, each.is_exclusive) for each in number.lower]
    highs = [-_least_above(-each.value * scale, each.is_exclusive) for each in number.upper]
    nearest = max([0, *lows, *(-high for high in highs)])
    reach = max(10**_MAX_WHOLE_DIGITS * scale - 1, 10 * nearest)
    low, high = max([-reach, *lows]), min([reach, *highs])

    digits = _Digits(rules, decimals, step)
    options = digits.magnitudes(max(low, 0), high)
    options += [f'"-" {option}' for option in digits.magnitudes(max(-high, 1), -low)]
    return rules.add(*options) if options else None


def _least_above(value: Fraction, is_exclusive: bool) -> int:
    return math.floor(value) + 1 if is_exclusive else math.ceil(value)


def _decimals(value: Fraction) -> int:
    places = range(_MAX_DECIMALS)
    return next((n for n in places if (value * 10**n).denominator == 1), _MAX_DECIMALS)


class _Digits:
    def __init__(self, rules: Rules, decimals: int, step: int) -> None:
        self._rules = rules
        self._decimals = decimals
        self._step = step
        self._tails: dict[tuple[int, int, int, int], str | None] = {}

    def magnitudes(self, low: int, high: int) -> list[str]:
        """One rule for each count of whole digits, since a number can't start with a zero."""
        fewest = self._decimals + 1
        tails = []
        for width in range(fewest, max(fewest, len(str(high))) + 1):
            first = 0 if width == fewest else 10 ** (width - 1)
            tails.append(self._tail(width, max(low, first), high, 0))
        return [tail for tail in tails if tail]

    def _tail(self, width: int, low: int, high: int, residue: int) -> str | None:
        """`width` digits whose value is in `low..high`, and is `residue` modulo the step."""
        low, high = max(low, 0), min(high, 10**width - 1)
        if low + (residue - low) % self._step > high:
            return None
        if (key := (width, low, high, residue)) not in self._tails:
            if len(self._tails) > _MAX_STATES:
                raise UnenforceableError("it has too many remainders; narrow the range")
            self._tails[key] = self._rules.add(*self._options(*key))
        return self._tails[key]

    def _options(self, width: int, low: int, high: int, residue: int) -> list[str]:
        # Zeros at the end of the decimals may be left out.
        options = ['""'] if width <= self._decimals and low == residue == 0 else []
        digits_to: defaultdict[str, str] = defaultdict(str)
        for digit in range(10 if width else 0):
            value = digit * 10 ** (width - 1)
            rest = self._tail(width - 1, low - value, high - value, (residue - value) % self._step)
            if rest:
                digits_to[rest] += str(digit)
        point = '"." ' if width == self._decimals else ""
        return options + [f"{point}[{digits}] {rest}" for rest, digits in digits_to.items()]
