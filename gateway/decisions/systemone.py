"""The System One format, in and out."""

import re
from collections.abc import Mapping
from typing import Any

from gateway.decisions.answers import Answer, Decision
from gateway.decisions.questions import Inquiry, Option, Question, image_label
from gateway.images import Picture, check_count
from schemas.errors import InvalidRequestError
from schemas.systemone import (
    SystemOneAnswer,
    SystemOneQuestion,
    SystemOneReply,
    SystemOneRequest,
)
from schemas.wire import as_text


def read_request(request: SystemOneRequest) -> Inquiry:
    check_count([*request.images, *request.assets], "assets" if request.assets else "images")
    assets = {
        placeholder: Picture(asset.data_base64, f"assets.{placeholder}")
        for placeholder, asset in request.assets.items()
    }
    shared = [Picture.from_url(url, f"images[{at}]") for at, url in enumerate(request.images)]
    state = _labelled(request.state, assets, shared)
    mentioned = list(shared)
    _labelled([each.instructions for each in request.questions.values()], assets, mentioned)
    # An asset that nothing mentions belongs to the state.
    shared += [picture for picture in assets.values() if picture not in mentioned]
    questions = [
        _question(question, f"questions.{key[:64]}", assets, shared)
        for key, question in request.questions.items()
    ]
    return Inquiry(state, questions, tuple(shared), request.reasoning_budget, request.cache_salt)


def _question(
    question: SystemOneQuestion, param: str, assets: Mapping[str, Picture], shared: list[Picture]
) -> Question:
    criteria = question.criteria
    if _labelled(criteria, assets, []) != criteria:
        message = f"`{param}.criteria` mentions an image, which only a state or instructions can."
        raise InvalidRequestError(message, param=f"{param}.criteria")
    if isinstance(criteria, list):
        options = [Option(description=as_text(level)) for level in criteria]
    elif question.type == "noul":
        options = [Option(description=as_text(criteria.get(side))) for side in ("false", "true")]
    else:
        options = [Option(name, as_text(description)) for name, description in criteria.items()]
    pictures = list(shared)
    instructions = as_text(_labelled(question.instructions, assets, pictures))
    return Question(question.type, instructions, options, param, tuple(pictures[len(shared) :]))


def _labelled(content: Any, assets: Mapping[str, Picture], pictures: list[Picture]) -> Any:
    """The content with a label for each placeholder. Adds what it mentions to `pictures`."""
    if not assets:
        return content
    placeholders = re.compile("|".join(map(re.escape, sorted(assets, key=len, reverse=True))))

    def label(found: re.Match[str]) -> str:
        if (picture := assets[found[0]]) not in pictures:
            pictures.append(picture)
        return image_label(pictures.index(picture) + 1)

    def visit(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: visit(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(visit, value))
        return placeholders.sub(label, value) if isinstance(value, str) else value

    return visit(content)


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
