"""The System One format, in and out."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from gateway.decisions.answers import Answer, Decision
from gateway.decisions.questions import Inquiry, Option, Question, image_label
from gateway.images import Picture, check_count
from schemas.errors import InvalidRequestError
from schemas.systemone import (
    Asset,
    SystemOneAnswer,
    SystemOneQuestion,
    SystemOneReply,
    SystemOneRequest,
)
from schemas.wire import as_text


def read_request(request: SystemOneRequest) -> Inquiry:
    check_count([*request.images, *request.assets], "assets" if request.assets else "images")
    images = [Picture.from_url(url, f"images[{at}]") for at, url in enumerate(request.images)]
    assets = _Assets(request.assets, first_number=len(images) + 1)
    shared: list[str] = []
    state = assets.labelled(request.state, shared)
    mentioned = list(shared)
    assets.labelled([each.instructions for each in request.questions.values()], mentioned)
    # An asset that nothing mentions belongs to the state.
    shared += [placeholder for placeholder in request.assets if placeholder not in mentioned]
    questions = [
        _question(question, f"questions.{key[:64]}", assets, shared)
        for key, question in request.questions.items()
    ]
    pictures = (*images, *assets.pictures(shared))
    return Inquiry(state, questions, pictures, request.reasoning_budget, request.cache_salt)


class _Assets:
    """They go by their placeholders, so that a mention costs nothing of an image's size."""

    def __init__(self, assets: Mapping[str, Asset], first_number: int) -> None:
        self._pictures = {
            placeholder: Picture(asset.data_base64, f"assets.{placeholder}")
            for placeholder, asset in assets.items()
        }
        self._first_number = first_number
        self._pattern = re.compile("|".join(map(re.escape, sorted(assets, key=len, reverse=True))))

    def pictures(self, placeholders: Sequence[str]) -> tuple[Picture, ...]:
        return tuple(self._pictures[each] for each in placeholders)

    def labelled(self, content: Any, seen: list[str]) -> Any:
        """The content with a label for each placeholder. Adds the new ones to `seen`."""

        def label(found: re.Match[str]) -> str:
            if found[0] not in seen:
                seen.append(found[0])
            return image_label(self._first_number + seen.index(found[0]))

        def visit(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: visit(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(visit, value))
            return self._pattern.sub(label, value) if isinstance(value, str) else value

        return visit(content) if self._pictures else content

    def occur_in(self, value: Any) -> bool:
        """Keys count too: a choice's names are keys."""
        if not self._pictures:
            return False
        if isinstance(value, dict):
            return self.occur_in([*value, *value.values()])
        if isinstance(value, list):
            return any(map(self.occur_in, value))
        return isinstance(value, str) and self._pattern.search(value) is not None


def _question(
    question: SystemOneQuestion, param: str, assets: _Assets, shared: list[str]
) -> Question:
    criteria = question.criteria
    if assets.occur_in(criteria):
        message = f"`{param}.criteria` mentions an image, which only a state or instructions can."
        raise InvalidRequestError(message, param=f"{param}.criteria")
    if isinstance(criteria, list):
        options = [Option(description=as_text(level)) for level in criteria]
    elif question.type == "noul":
        options = [Option(description=as_text(criteria.get(side))) for side in ("false", "true")]
    else:
        options = [Option(name, as_text(description)) for name, description in criteria.items()]
    seen = list(shared)
    instructions = as_text(assets.labelled(question.instructions, seen))
    own = assets.pictures(seen[len(shared) :])
    return Question(question.type, instructions, options, param, own)


def write_reply(request: SystemOneRequest, model: str, decision: Decision) -> SystemOneReply:
    pairs = zip(request.questions.items(), decision.answers, strict=True)
    usage = decision.usage
    return {
        "model": model,
        "readout": decision.readout,
        "answers": {key: _answer(question, answer) for (key, question), answer in pairs},
        "usage": {"input_tokens": usage.input_tokens, "output_tokens": usage.reasoning_tokens},
    }


def _answer(question: SystemOneQuestion, answer: Answer) -> SystemOneAnswer:
    written = _figures(question, answer)
    if answer.thought:
        written["reasoning"] = answer.thought
    return written


def _figures(question: SystemOneQuestion, answer: Answer) -> SystemOneAnswer:
    if question.type == "noul":
        return {"type": "noul", "noul": answer.probabilities[1]}
    if question.type == "choice":
        names = list(question.criteria)
        return {
            "type": "choice",
            "choice": names[answer.best],
            "confidence": answer.choice_confidence,
            "probabilities": dict(zip(names, answer.probabilities, strict=True)),
        }
    legend = {str(level): description for level, description in enumerate(question.criteria)}
    return {
        "type": "score",
        "score": answer.score,
        "confidence": answer.score_confidence,
        "legend": legend,
        "probabilities": dict(zip(legend, answer.probabilities, strict=True)),
    }
