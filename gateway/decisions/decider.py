"""One model's decisions: picks a readout, asks it, and turns its logits into answers."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from backends.tickets import current_ticket
from gateway.chat.choices import softmax
from gateway.decisions.answers import Answer, Decision
from gateway.decisions.probe import reads_letters
from gateway.decisions.questions import Inquiry, Question
from gateway.decisions.readouts.base import Reading, Readout, Situation, Usage
from gateway.decisions.readouts.letters import Letters
from gateway.images import Picture, decode, refuse_pictures
from schemas.calibration import Fit
from schemas.decisions import ReadoutName
from schemas.errors import (
    ContextLengthError,
    DecisionLengthError,
    DeviceMemoryError,
    InvalidRequestError,
    TooLargeError,
    require_at_most,
)

MAX_QUESTION_CHARACTERS = 2**20


@dataclass
class Decider:
    readouts: Mapping[ReadoutName, Readout]
    fingerprint: str = ""
    """Of the model's weights."""
    default: ReadoutName | None = None
    """None until the model has been probed."""
    temperatures: Fit | None = None

    async def default_readout(self) -> ReadoutName:
        if self.default is None:
            letters = self.readouts.get("letters")
            is_able = isinstance(letters, Letters) and await reads_letters(letters)
            self.default = "letters" if is_able else next(iter(self.readouts))
        return self.default

    async def decide(self, inquiry: Inquiry, asked: ReadoutName | Literal["auto"]) -> Decision:
        name = await self.default_readout() if asked == "auto" else asked
        readings, usage = await self.read(inquiry, name)
        ticket = current_ticket()
        ticket.prompt_tokens += usage.input_tokens
        ticket.cached_tokens += usage.cached_tokens
        ticket.completion_tokens += usage.reasoning_tokens
        fit, has_thought = self.temperatures, self.thinks(inquiry, name)
        temperatures = (
            fit.readouts.get(name, {}) if fit and fit.after_thinking == has_thought else {}
        )
        answers = [
            _answer(question, reading, temperatures.get(question.kind, 1))
            for question, reading in zip(inquiry.questions, readings, strict=True)
        ]
        return Decision(name, answers, usage)

    def thinks(self, inquiry: Inquiry, name: ReadoutName) -> bool:
        return inquiry.budget != 0 and self.readouts[name].can_think

    async def read(self, inquiry: Inquiry, name: ReadoutName) -> tuple[list[Reading], Usage]:
        """Each question's logits before any fitted temperature."""
        if (readout := self.readouts.get(name)) is None:
            message = f"This model has no `{name}` readout. It has: {', '.join(self.readouts)}."
            raise InvalidRequestError(message, param="readout")
        if inquiry.budget and name in ("head", "reranker"):
            message = f"The `{name}` readout can't think before it decides."
            raise InvalidRequestError(message, param="reasoning_budget")
        _check_size(inquiry.questions)
        try:
            return await _read(readout, inquiry)
        except ContextLengthError as error:
            raise DecisionLengthError(error.cause, error.limit, param=error.param) from error
        except DeviceMemoryError as error:
            message = f"{error} Send a shorter {inquiry.param} or fewer images."
            raise TooLargeError(message) from error


def _check_size(questions: Sequence[Question]) -> None:
    texts = (text for each in questions for text in (each.instructions, *map(str, each.options)))
    characters = sum(map(len, texts))
    require_at_most(MAX_QUESTION_CHARACTERS, characters, "characters in the questions", "questions")


async def _read(readout: Readout, inquiry: Inquiry) -> tuple[list[Reading], Usage]:
    # An image in a question comes before the state, so only questions with the same ones share it.
    groups: defaultdict[tuple[Picture, ...], list[int]] = defaultdict(list)
    for at, question in enumerate(inquiry.questions):
        groups[(*inquiry.pictures, *question.pictures)].append(at)
    pictures = dict.fromkeys(picture for group in groups for picture in group)
    if not readout.takes_images:
        refuse_pictures(pictures)
    images = {picture: await asyncio.to_thread(decode, picture) for picture in pictures}

    situation = Situation(inquiry.state, (), inquiry.budget, inquiry.cache_scope, inquiry.param)
    readings: dict[int, Reading] = {}
    for group, places in groups.items():
        given = [inquiry.questions[at] for at in places]
        asked = given if readout.is_trained else list(map(_in_fixed_order, given))
        seen = replace(situation, images=[images[picture] for picture in group])
        results = await readout.read(seen, asked)
        readings.update(
            zip(places, map(_in_given_order, results, asked, given, strict=True), strict=True)
        )
    return [readings[at] for at in sorted(readings)], situation.usage


def _in_fixed_order(question: Question) -> Question:
    """No readout can then depend on the caller's order. Options that read alike are asked once."""
    if question.kind != "choice":
        return question
    return replace(question, options=sorted(set(question.options)))


def _in_given_order(reading: Reading, asked: Question, given: Question) -> Reading:
    if asked is given:
        return reading
    logits = dict(zip(asked.options, reading.logits, strict=True))
    return replace(reading, logits=[logits[option] for option in given.options])


def _answer(question: Question, reading: Reading, temperature: float) -> Answer:
    shares = softmax([logit / temperature for logit in reading.logits])
    places: Sequence[int] = range(len(shares))
    if question.kind == "choice":  # A tie doesn't go to whichever the caller listed first.
        places = sorted(places, key=question.options.__getitem__)
    return Answer(shares, max(places, key=shares.__getitem__), reading.thought)
