"""Narrows an expression to matches of a given length, where no automaton is small enough.

With one repetition in the expression, no match of that length is lost.
"""

from dataclasses import replace

from gateway.constraints.text.regex import Alternation, Concatenation, Regex, Repetition, widths

# A repeated group gets at least this many characters each time, so that it can hold a word.
_USEFUL_GROUP = 16


def shortened(regex: Regex, longest: int) -> Regex:
    low, high = widths(regex)
    if high <= longest or low > longest:
        return regex
    match regex:
        case Alternation(options):
            fitting = (option for option in options if widths(option)[0] <= longest)
            return Alternation(tuple(shortened(option, longest) for option in fitting))
        case Concatenation(items):
            # The modest parts take what they need, and the rest share what is left equally.
            parts, spare = list(items), longest - low
            order = sorted(range(len(parts)), key=lambda place: _slack(parts[place]))
            for done, place in enumerate(order):
                own = widths(parts[place])[0]
                parts[place] = shortened(parts[place], own + spare // (len(order) - done))
                spare -= int(widths(parts[place])[1]) - own
            return Concatenation(tuple(parts))
        case Repetition(item, least, most):
            item_low, item_high = widths(item)
            each = int(min(item_high, max(item_low, min(_USEFUL_GROUP, longest), 1)))
            count = max(least, min(longest // each, longest if most is None else most))
            return Repetition(shortened(item, longest // max(count, 1)), least, count)
    return regex


def lengthened(regex: Regex, shortest: int) -> Regex:
    low, high = widths(regex)
    if low >= shortest or high < shortest:
        return regex
    match regex:
        case Alternation(options):
            fitting = (option for option in options if widths(option)[1] >= shortest)
            return Alternation(tuple(lengthened(option, shortest) for option in fitting))
        case Concatenation(items):
            # Any one part may make up the difference.
            needed, ways = shortest - low, []
            for place, item in enumerate(items):
                if _slack(item) >= needed:
                    grown = lengthened(item, widths(item)[0] + needed)
                    ways.append(Concatenation((*items[:place], grown, *items[place + 1 :])))
            return Alternation(tuple(ways)) if ways else regex
        case Repetition(item, least, _):
            if widths(item) == (1, 1):
                return replace(regex, least=shortest)
            count = max(least, 1)
            return replace(regex, item=lengthened(item, -(-shortest // count)), least=count)
    return regex


def _slack(regex: Regex) -> float:
    low, high = widths(regex)
    return high - low
