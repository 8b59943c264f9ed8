"""Rules for JSON numbers within bounds. Every run of digits is finite, so a weak model ends it.

Clients read a number that has a point or an exponent as a 64-bit float. Such a number is allowed
only if it is valid both as it is written and as it is read.
"""

import math
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from fractions import Fraction

from gateway.constraints.ebnf import Rules, UnenforceableError

# Enough for a 256-bit integer.
_WHOLE_DIGITS = 78
# Under a `multipleOf`, each digit takes a rule for each remainder.
_WHOLE_DIGITS_OF_MULTIPLES = 19
# JavaScript writes a float's 17 digits after up to five zeros before it turns to an exponent.
_DECIMALS = 22
_MANTISSA_DECIMALS = 16
_MAX_DECIMALS = 30
# A decimal with this many digits comes back unchanged from a float.
_FLOAT_DIGITS = 15
_TRAILING_ZEROS = 2
_MAX_STATES = 4000
# A compiled grammar grows with the square of its rules, and `{0,n}` would make n of them.
_DIGITS_PER_RULE = 8

_LARGEST_FLOAT = Fraction(repr(sys.float_info.max))
# Exponents stay well within a float's, so that no number is read as zero or infinity.
_MAX_EXPONENT = 299


@dataclass(frozen=True)
class Bound:
    value: Fraction
    is_exclusive: bool
    is_float: bool = False
    """Whether a validator reads the bound itself as a float."""

    def __neg__(self) -> Bound:
        return replace(self, value=-self.value)

    @property
    def as_read(self) -> Fraction:
        return Fraction(float(self.value)) if self.is_float else self.value


@dataclass(frozen=True)
class Number:
    lower: tuple[Bound, ...] = ()
    upper: tuple[Bound, ...] = ()
    divisors: tuple[Fraction, ...] = ()
    may_have_point: bool = True
    """False for an integer of draft 4, in which `5.0` is not one."""


def number_rule(rules: Rules, number: Number) -> str | None:
    """The rule for the valid numbers, or None if there are none."""
    if not (number.lower or number.upper or number.divisors):
        return _any_number(rules)
    options = _unsigned(rules, number.lower, number.upper, number)
    upper, lower = (tuple(-each for each in side) for side in (number.lower, number.upper))
    if number.divisors:
        lower += (Bound(Fraction(0), is_exclusive=True),)
    # A sign must lead to more than zero, or a model that means -5 would be left with -0.
    has_room = all(bound.value > 0 for bound in upper)
    if has_room and (negatives := _unsigned(rules, lower, upper, number)):
        options.append(f'"-" {rules.add(*negatives)}')
    return rules.add(*options) if options else None


def _any_number(rules: Rules) -> str:
    fraction = rules.add('""', f'"." [0-9] {_run(rules, "[0-9]", _DECIMALS - 1)}')
    sign, whole = "[eE] [+\\u002d]?", f"[1-9] {_run(rules, '[0-9]', _WHOLE_DIGITS - 1)}"
    plain = f'("0" | {whole}) {fraction} ({sign} [0-9] [0-9]?)?'
    return rules.add(f'"-"? ({plain} | [1-9] {fraction} {sign} [12] [0-9] [0-9])')


def _run(rules: Rules, digit: str, most: int) -> str:
    """The rule for the digit, from no times up to `most` times."""
    counts = range(min(most + 1, _DIGITS_PER_RULE))
    options = [" ".join([digit] * count) or '""' for count in counts]
    if most >= _DIGITS_PER_RULE:
        rest = _run(rules, digit, most - _DIGITS_PER_RULE)
        options.append(" ".join([*[digit] * _DIGITS_PER_RULE, rest]))
    return rules.add(*options)


def _unsigned(
    rules: Rules, lower: tuple[Bound, ...], upper: tuple[Bound, ...], number: Number
) -> list[str]:
    """The ways to write the number's digits, for magnitudes within these bounds."""
    divisors = number.divisors
    step = math.lcm(*(divisor.numerator for divisor in divisors))
    low = max([0, *map(_least_integer, lower)])
    longest = _WHOLE_DIGITS if step == 1 else _WHOLE_DIGITS_OF_MULTIPLES
    high = min([max(10**longest - 1, 10 * low), *(-_least_integer(-each) for each in upper)])
    integers = _Digits(rules, 0, step)
    decimals = min(map(_decimals, divisors), default=_DECIMALS)
    if not decimals:
        # A model that means 7.5 can end with 7.0, where a ban on the point would leave it 75.
        # An exponent would undo that, as 7.5e1.
        exact = integers.magnitudes(low, min(high, 10**_FLOAT_DIGITS - 1))
        zeros = _run(rules, '"0"', _TRAILING_ZEROS - 1)
        padded = [f'{rules.add(*exact)} ".0" {zeros}'] if exact and number.may_have_point else []
        return integers.magnitudes(low, high) + padded

    least = max([Fraction(0), *map(_least_float, lower)])
    most = min([_LARGEST_FLOAT, *(-_least_float(-each) for each in upper)])
    options = [] if divisors else _scientific(rules, least, most)
    # The rules for decimals also spell integers, which are not rounded when they are read.
    least, below = Fraction(low) if least <= low - 1 else least, Fraction(high + 1)
    places = decimals + _TRAILING_ZEROS if divisors else decimals
    units = math.lcm(*((divisor * 10**places).numerator for divisor in divisors))
    # Rounding to a float keeps a multiple of 0.01 one, but not a multiple of 0.07.
    if divisors and units != 10**_TRAILING_ZEROS:
        below = min(below, Fraction(10**_FLOAT_DIGITS, 10**decimals))
    options += _Digits(rules, places, units).between(least, most, below=below)
    has_integers = least <= low and high <= most and high < below
    if options and (has_integers or step > 1):
        return options
    return options + integers.magnitudes(low, high)


def _least_integer(bound: Bound) -> int:
    """The first integer that meets a lower bound."""
    value = max(bound.value, bound.as_read)
    return math.floor(value) + 1 if bound.is_exclusive else math.ceil(value)


def _least_float(bound: Bound) -> Fraction:
    """A decimal from which on every number meets a lower bound, also once it is rounded."""
    if abs(bound.value) > _LARGEST_FLOAT or (bound.value == _LARGEST_FLOAT and bound.is_exclusive):
        return 2 * bound.value
    nearest = float(bound.value)
    written = Fraction(repr(nearest))
    margin = min(written - bound.value, Fraction(nearest) - bound.as_read)
    if margin < 0 or (margin == 0 and bound.is_exclusive):
        return Fraction(repr(math.nextafter(nearest, sys.float_info.max)))
    return written


def _decimals(value: Fraction) -> int:
    places = range(_MAX_DECIMALS)
    return next((n for n in places if (value * 10**n).denominator == 1), _MAX_DECIMALS)


def _scientific(rules: Rules, least: Fraction, most: Fraction) -> list[str]:
    """Positive numbers in a range, with one digit from 1 to 9 before the point and an exponent."""
    digits, ten = _Digits(rules, _MANTISSA_DECIMALS, 1), Fraction(10)
    least = max(least, ten**-_MAX_EXPONENT)
    if least > most:
        return []
    first, last = _exponent(least), min(_exponent(most), _MAX_EXPONENT)
    # Only the first and the last exponent can limit the mantissa. Most often the first doesn't.
    spans = [(first, first), (first + 1, last - 1), (last, last)]
    if least == ten**first:
        spans = [(first, last - 1), (last, last)]
    options: list[str] = []
    for low, high in spans if first <= last else ():
        span = max(least / ten**low, Fraction(1)), most / ten**high
        if low <= high:
            exponent = rules.add(*_exponents(rules, low, high))
            options += [f"{each} [eE] {exponent}" for each in digits.between(*span, below=10)]
    return options


def _exponent(value: Fraction) -> int:
    guess = len(str(value.numerator)) - len(str(value.denominator))
    return guess if value >= Fraction(10) ** guess else guess - 1


def _exponents(rules: Rules, low: int, high: int) -> list[str]:
    """The integers in a range. One digit may have a zero before it, as in `1e-05`."""
    digits, options = _Digits(rules, 0, 1), []
    for signs, least, most in ((("", '"+"'), max(low, 0), high), (('"-"',), max(-high, 1), -low)):
        texts = digits.magnitudes(least, most)
        texts += [f'"0" {each}' for each in digits.magnitudes(least, min(most, 9))]
        options += [f"{sign} {text}".strip() for sign in signs for text in texts]
    return options


class _Digits:
    """Writes numbers with up to so many decimals, as integer counts of the last decimal place."""

    def __init__(self, rules: Rules, decimals: int, step: int) -> None:
        self._rules = rules
        self._decimals = decimals
        self._step = step
        self._tails: dict[tuple[int, int, int, int], str | None] = {}

    def between(self, least: Fraction, most: Fraction, *, below: Fraction | int) -> list[str]:
        """Rules for the numbers from `least` to `most` that are less than `below`."""
        scale = 10**self._decimals
        high = min(math.floor(most * scale), math.ceil(below * scale) - 1)
        return self.magnitudes(math.ceil(least * scale), high)

    def magnitudes(self, low: int, high: int) -> list[str]:
        """Rules by the count of whole digits, since a number can't start with a zero."""
        if low > high:
            return []
        fewest, unit = self._decimals + 1, 10**self._decimals
        options, free = [], []
        for width in range(fewest, max(fewest, len(str(high))) + 1):
            first = 0 if width == fewest else 10 ** (width - 1)
            if first and low <= first and 10**width - 1 <= high and unit % self._step == 0:
                free.append(width - fewest)
            else:
                options.append(self._tail(width, max(low, first), high, 0))
        # One rule serves all the widths at which any whole digits will do.
        if free:
            decimals = self._tail(self._decimals, 0, unit - 1, 0)
            more = _run(self._rules, "[0-9]", free[-1] - free[0])
            options.append(f"[1-9] {'[0-9] ' * free[0]}{more} {decimals}")
        return [option for option in options if option]

    def _tail(self, width: int, low: int, high: int, residue: int) -> str | None:
        """`width` digits whose value is in `low..high`, and is `residue` modulo the step."""
        low, high = max(low, 0), min(high, 10**width - 1)
        if low + (residue - low) % self._step > high:
            return None
        if 0 < width < self._decimals and low == residue == 0:
            if high == 0 or self._step >= 10**width:
                return _run(self._rules, '"0"', width)
            if high == 10**width - 1 and self._step == 1:
                return _run(self._rules, "[0-9]", width)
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
