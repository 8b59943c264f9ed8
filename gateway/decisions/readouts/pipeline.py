"""A checkpoint that transformers' decision pipeline runs, with the prompts that it ships."""

from collections.abc import Mapping, Sequence
from typing import Any

from backends.base import PassBackend, Verdict
from gateway.decisions.questions import Question, image_label
from gateway.decisions.readouts.base import Reading, Situation
from gateway.rerank.windows import MAX_CHARACTERS_PER_TOKEN
from schemas.errors import ContextLengthError


class Pipeline:
    can_think = False
    is_trained = True

    def __init__(
        self, backend: PassBackend[Mapping[str, Any], Verdict], *, takes_images: bool
    ) -> None:
        self.takes_images = takes_images
        self._backend = backend

    async def read(self, situation: Situation, questions: Sequence[Question]) -> list[Reading]:
        limit, text = self._backend.context_length, situation.text
        if len(text) > limit * MAX_CHARACTERS_PER_TOKEN:
            cause = f"the {situation.param} has {len(text)} characters"
            raise ContextLengthError(cause, limit, param=situation.param)
        shared: dict[str, Any] = {"state": situation.state}
        if situation.images:
            # The library shows an image only where the state's text mentions it.
            assets = {image_label(at): image for at, image in enumerate(situation.images, 1)}
            unmentioned = "".join(label for label in assets if label not in text)
            shared = {"state": unmentioned + text, "assets": assets}
        # One question at a time: some templates would show a question the others.
        asked = list(map(_native, questions))
        verdicts = await self._backend.run([shared | {"questions": {"q": q}} for q, _ in asked])
        situation.usage.input_tokens += sum(verdict.tokens for verdict in verdicts)
        return [
            Reading([verdict.logits["q"][name] for name in names])
            for verdict, (_, names) in zip(verdicts, asked, strict=True)
        ]


def _native(question: Question) -> tuple[dict[str, Any], list[str]]:
    """The question as the library takes it, and the names that it gives the options."""
    options = question.options
    descriptions = [option.description or None for option in options]
    criteria: Any
    if question.kind == "score":
        names, criteria = list(map(str, range(len(options)))), list(map(str, options))
    else:
        names = ["false", "true"] if question.kind == "noul" else [each.name for each in options]
        criteria = dict(zip(names, descriptions, strict=True))
    instructions = question.instructions or None
    return {"type": question.kind, "instructions": instructions, "criteria": criteria}, names
