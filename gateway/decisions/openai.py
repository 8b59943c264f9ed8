"""OpenAI's decision format, in and out."""

from collections.abc import Sequence

from gateway.decisions.answers import Answer, Decision
from gateway.decisions.questions import Inquiry, Option, Question, image_label
from gateway.images import Picture, check_count
from schemas.errors import InvalidRequestError
from schemas.openai_decisions import (
    DecisionAnswer,
    DecisionQuestion,
    DecisionReply,
    DecisionRequest,
    InputItem,
    Parts,
)
from schemas.wire import as_text


def read_request(request: DecisionRequest) -> Inquiry:
    shared: list[Picture] = []
    state = request.input if isinstance(request.input, str) else _transcript(request.input, shared)
    questions = [
        _question(question, f"questions[{at}]", shared)
        for at, question in enumerate(request.questions)
    ]
    check_count([*shared, *(each for one in questions for each in one.pictures)], "input")
    key, salt = request.prompt_cache_key, request.cache_salt
    scope = as_text([salt, key]) if key else salt
    return Inquiry(state, questions, tuple(shared), request.reasoning_budget, scope, "input")


def _transcript(items: Sequence[InputItem], pictures: list[Picture]) -> str:
    """The items are evidence, so they are quoted in the state and don't become turns."""
    tools: dict[str, str] = {}
    entries = []
    for at, item in enumerate(items):
        if item.type == "message":
            text = _text(item.content, f"input[{at}].content", pictures)
            is_alone = len(items) == 1 and item.role == "user"
            entries.append(text if is_alone else f"{item.role.capitalize()}: {text}")
        elif not item.type.endswith("_output"):
            tools[item.call_id] = ".".join(filter(None, (item.namespace, item.name)))
            entries.append(f"Call to {tools[item.call_id]}: {item.arguments or item.input}")
        elif item.call_id in tools:
            text = _text(item.output, f"input[{at}].output", pictures)
            entries.append(f"Result of {tools[item.call_id][:64]}: {text}")
        else:
            param = f"input[{at}].call_id"
            raise InvalidRequestError(f"`{param}` matches no earlier call.", param=param)
    return "\n\n".join(entries)


def _text(parts: Parts, param: str, pictures: list[Picture]) -> str:
    """Adds the parts' images to `pictures`."""
    if isinstance(parts, str):
        return parts
    texts = []
    for at, part in enumerate(parts):
        if part.type == "input_image":
            pictures.append(Picture.from_url(part.image_url, f"{param}[{at}]", part.detail))
            texts.append(image_label(len(pictures)))
        else:
            texts.append(
                as_text(part.data) if part.type == "input_json" else part.text + part.refusal
            )
    return "\n".join(texts)


def _question(question: DecisionQuestion, param: str, shared: list[Picture]) -> Question:
    pictures = list(shared)
    instructions = _text(question.instructions, f"{param}.instructions", pictures)
    own = tuple(pictures[len(shared) :])
    if question.type == "predicate":
        return Question("noul", instructions, [Option(), Option()], param, own)
    # The string "true" is quoted where the boolean is an option too.
    booleans = {as_text(each.value) for each in question.choices if isinstance(each.value, bool)}
    quoted: dict[object, str] = {text: f'"{text}"' for text in booleans}
    options = [
        *(
            Option(as_text(quoted.get(each.value, each.value)), each.description or "")
            for each in question.choices
        ),
        *(Option(each.label, each.description or "") for each in question.levels),
    ]
    return Question(question.type, instructions, options, param, own)


def write_reply(request: DecisionRequest, model: str, decision: Decision) -> DecisionReply:
    usage = decision.usage
    return {
        "model": model,
        "readout": decision.readout,
        "answers": list(map(_answer, request.questions, decision.answers, strict=True)),
        "usage": {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.reasoning_tokens,
            "total_tokens": usage.input_tokens + usage.reasoning_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        },
    }


def _answer(question: DecisionQuestion, answer: Answer) -> DecisionAnswer:
    shares = answer.probabilities
    written: DecisionAnswer = {"type": question.type, "name": question.name}
    if answer.thought:
        written["reasoning"] = answer.thought
    if question.type == "predicate":
        written["probability"] = shares[1]
    elif question.type == "choice":
        written["choice"] = question.choices[answer.best].value
        written["confidence"] = answer.choice_confidence
        written["probabilities"] = [
            {"value": choice.value, "probability": share}
            for choice, share in zip(question.choices, shares, strict=True)
        ]
    else:
        written["score"] = answer.score
        written["confidence"] = answer.score_confidence
        written["probabilities"] = [
            {"value": at, "label": level.label, "probability": shares[at]}
            for at, level in enumerate(question.levels)
        ]
    return written
