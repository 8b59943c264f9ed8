"""Lists the options under letter codes, and reads which code the model would reply with."""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice, product
from statistics import fmean
from string import ascii_uppercase

from gateway.chat.model import LanguageModel
from gateway.decisions.asking import Asker, Query
from gateway.decisions.questions import DEFAULT_INSTRUCTIONS, Question, listed_options
from gateway.decisions.readouts.base import Reading, Situation
from schemas.decisions import MAX_OPTIONS
from schemas.errors import require_at_most

# Each rotation repeats the whole list, so all of them would cost the square of its length.
_MAX_ROTATIONS = 6


class Letters:
    is_trained = False

    def __init__(self, model: LanguageModel) -> None:
        self.takes_images = model.prompter.takes_images
        self._asker = Asker(model)

    @property
    def can_think(self) -> bool:
        return self._asker.can_think

    @cached_property
    def _codes(self) -> list[tuple[str, list[int]]]:
        """Past Z, pairs of letters that are one token: no code then starts with another."""
        pairs = map("".join, product(ascii_uppercase, repeat=2))
        spelled = ((code, self._asker.spell_start(code)) for code in (*ascii_uppercase, *pairs))
        usable = ((code, ids) for code, ids in spelled if len(code) == 1 or len(ids) == 1)
        return list(islice(usable, MAX_OPTIONS))

    async def read(self, situation: Situation, questions: Sequence[Question]) -> list[Reading]:
        # A thought about one listing would name codes that mean something else in the next.
        most = 1 if self._asker.thinks(situation) else _MAX_ROTATIONS
        return await self.read_rotated(situation, questions, most)

    async def read_rotated(
        self, situation: Situation, questions: Sequence[Question], most: int
    ) -> list[Reading]:
        """Averages log-probabilities over listings, which cancels a liking for some position."""
        plans = [(question, _orders(question)[:most]) for question in questions]
        queries = [self._query(question, order) for question, orders in plans for order in orders]
        replies = iter(await self._asker.ask(situation, queries))
        readings = []
        for question, orders in plans:
            listings = list(islice(replies, len(orders)))
            by_option = [
                dict(zip(order, listing.logits, strict=True))
                for order, listing in zip(orders, listings, strict=True)
            ]
            logits = [fmean(each[at] for each in by_option) for at in range(len(question.options))]
            readings.append(Reading(logits, listings[0].thought))
        return readings

    def _query(self, question: Question, order: Sequence[int]) -> Query:
        things = f"options in `{question.param}` for this model's letter codes"
        require_at_most(len(self._codes), len(order), things, question.param)
        codes, options = self._codes[: len(order)], listed_options(question)
        lines = (f"{code}. {options[at]}" for (code, _), at in zip(codes, order, strict=True))
        instructions = question.instructions or DEFAULT_INSTRUCTIONS
        text = "\n".join([instructions, *lines, "Reply with only the letter of the best option."])
        return Query(text, [tokens for _, tokens in codes], question.param)


def _orders(question: Question) -> list[list[int]]:
    places = list(range(len(question.options)))
    if question.kind == "score":  # Rotated, the levels would no longer be a scale.
        return [places, places[::-1]]
    count = min(len(places), _MAX_ROTATIONS)
    shifts = (turn * len(places) // count for turn in range(count))
    return [places[shift:] + places[:shift] for shift in shifts]
