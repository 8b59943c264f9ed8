"""Made-up English. Every call gives new text, so no server can answer from its cache."""

import random

_PEOPLE = "teacher driver farmer doctor painter sailor student builder judge nurse cook pilot"
_QUALITIES = "old young quiet busy careful tired famous local clever proud patient curious"
_ACTIONS = "found moved opened painted carried checked ordered lost cleaned sold repaired built"
_THINGS = "letter bridge engine garden window ticket basket camera table boat parcel clock"
_PLACES = "station market river school harbour library village office bank museum forest hotel"
_TIMES = "Monday Tuesday Friday Sunday January March April June August October December"
_WORDS = [words.split() for words in (_TIMES, _QUALITIES, _PEOPLE, _ACTIONS, _THINGS, _PLACES)]
_, QUALITIES, _, _, THINGS, PLACES = _WORDS


def sentences(count: int) -> str:
    """About 12 tokens a sentence."""
    form = "Last {} the {} {} {} a {} near the {}."
    return " ".join(form.format(*map(random.choice, _WORDS)) for _ in range(count))
