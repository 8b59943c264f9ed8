"""How the likelihood readout words a question, and what it compares the answer with.

Options are not listed in the prompt, since a small model would only copy the first.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from gateway.decisions.asking import Asker, Query
from gateway.decisions.questions import DEFAULT_INSTRUCTIONS, Option, Question, listed_options
from gateway.decisions.readouts.base import Situation

_NOTHING = "N/A"
# A model's lean to yes, or to one end of a scale, shows only on text that looks real.
_UNRELATED = "The meeting was moved to the second floor, and lunch will be served at noon."
_LABEL, _ANSWER = 'Label: "', 'Answer: "'
# Taking off the whole baseline favours options that are unlikely in themselves.
_CHOICE_CORRECTION = 0.85


@dataclass(frozen=True)
class Wording:
    query: Query
    owners: Sequence[int] = ()
    """The option that each continuation stands for. Without them, those are No and Yes."""
    empty_states: Sequence[str] = ()
    control: Query | None = None
    """The same query with an empty question, which is compared with in their place."""
    correction: float = 1.0
    """How much of the baseline is taken off."""


class Writer:
    def __init__(self, asker: Asker) -> None:
        self._asker = asker

    def wordings(self, situation: Situation, questions: Sequence[Question]) -> list[list[Wording]]:
        self._asker.check_state(situation)
        state = _phrase(situation.text)
        return [self._wordings(question, state) for question in questions]

    def _wordings(self, question: Question, state: str) -> list[Wording]:
        texts, both = _texts(question), (_NOTHING, _UNRELATED)
        owners = [at for at, own in enumerate(texts) for _ in own]
        quoted = partial(self._quoted, question.instructions, chain(*texts), question.param)
        if question.kind == "score":
            return [Wording(quoted(_ANSWER), owners, both)]
        if question.kind == "choice" and _are_quoted(question, state):
            query = quoted(_ANSWER)
            return [Wording(query, owners, control=replace(query, text=_NOTHING))]
        if question.kind == "choice":
            return [Wording(quoted(_LABEL), owners, [_NOTHING], correction=_CHOICE_CORRECTION)]
        if not all(option.description for option in question.options):
            return [Wording(self._yes_or_no(question), empty_states=both)]
        described = Wording(quoted(_LABEL), owners, both)
        bare = self._yes_or_no(replace(question, options=[Option(), Option()]))
        return (
            [described, Wording(bare, empty_states=both)] if question.instructions else [described]
        )

    def listing(self, question: Question) -> Query:
        """A thought has to know the options. Its conclusion then needs no correction."""
        if question.kind == "noul":
            return self._yes_or_no(question)
        lines = [question.instructions or DEFAULT_INSTRUCTIONS, "Options:"]
        lines += (f"- {option}" for option in question.options)
        names = (option.name or option.description for option in question.options)
        return self._quoted("\n".join(lines), names, question.param, _ANSWER)

    def _quoted(self, instructions: str, texts: Iterable[str], param: str, opening: str) -> Query:
        # The closing quote keeps an option from gaining by being the start of another.
        continuations = [self._asker.spell(f'{text}"') for text in texts]
        start = self._asker.spell_start(opening)
        return Query(instructions or DEFAULT_INSTRUCTIONS, continuations, param, start)

    def _yes_or_no(self, question: Question) -> Query:
        sides = zip(question.options, listed_options(question), strict=True)
        meanings = (line for option, line in sides if option.description)
        text = "\n".join(filter(None, [question.instructions, *meanings, "Answer Yes or No."]))
        return Query(text, list(map(self._asker.spell_start, ("No", "Yes"))), question.param)


def _texts(question: Question) -> list[list[str]]:
    """What stands for each option: its description, and its name unless the names are mere ids."""
    names = [option.name.replace("_", " ") for option in question.options]
    words = [set(_phrase(name).split()) for name in names]
    shared = set.intersection(*words)  # Such as the first in "option 1" and "option 2".
    are_ids = 2 * sum(any(map(_is_word, own - shared)) for own in words) < len(names)
    texts = []
    for name, option in zip(names, question.options, strict=True):
        if not option.description:
            texts.append([name])
        else:
            texts.append(
                [option.description] if are_ids or not name else [name, option.description]
            )
    return texts


def _is_word(text: str) -> bool:
    """Counted in bytes, so that one Chinese character is enough."""
    return len(text.encode()) >= 3 and not any(map(str.isdigit, text))


def _are_quoted(question: Question, state: str) -> bool:
    """Whether most options stand in the state, which then makes them all likely, right or not."""
    if not question.instructions or any(option.description for option in question.options):
        return False
    count = sum(_phrase(option.name) in state for option in question.options)
    return 2 * count > len(question.options)


def _phrase(text: str) -> str:
    """Its words, each between spaces, so that only whole ones match."""
    words = re.findall(r"[^\W_]+", text.casefold())
    return f" {' '.join(words)} "
