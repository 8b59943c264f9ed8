"""Puts many queries about one state to a language model. The state is tokenised once."""

import asyncio
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from backends.base import Branch
from backends.vision import Prompt
from backends.vocabulary import shared_length
from gateway.chat.model import LanguageModel
from gateway.decisions.readouts.base import Reading, Situation
from gateway.decisions.thinking import can_think, think
from gateway.tasks import gather
from schemas.errors import ContextLengthError

# Each continuation holds its whole context while it is scored, so this bounds a batch's memory.
_BATCH_TOKENS = 2**21
_STAND_IN = Situation("N/A")


@dataclass(frozen=True)
class Query:
    text: str
    """What follows the state and the asker's `joint` in the user's turn."""
    continuations: Sequence[Sequence[int]]
    param: str
    opening: Sequence[int] = ()
    """The start of the reply, which the continuations follow."""

    @property
    def reply_length(self) -> int:
        return len(self.opening) + max(map(len, self.continuations))


@dataclass(frozen=True)
class _Rendered:
    query: Query
    head: Prompt
    """The tokens up to the state's end: one object for all the queries that share them."""
    tail: list[int]

    def prompt(self) -> Prompt:
        return replace(self.head, tokens=self.head.tokens + self.tail)

    def __len__(self) -> int:
        return len(self.head.tokens) + len(self.tail)


class Asker:
    def __init__(
        self, model: LanguageModel, joint: str = "\n\nQuestion: ", system: str = ""
    ) -> None:
        self._model = model
        self._joint = joint
        self._system = [{"role": "system", "content": system}] if system else []

    @cached_property
    def can_think(self) -> bool:
        return can_think(self._model)

    def thinks(self, situation: Situation) -> bool:
        return situation.budget != 0 and self.can_think

    def check_state(self, situation: Situation) -> None:
        self._model.prompter.check_characters([situation.text], situation.param)

    def spell(self, text: str) -> list[int]:
        """Text within a reply. A tokenizer that normalises it gives the nearest that it has."""
        vocabulary = self._model.vocabulary
        return vocabulary.spell(text) or vocabulary.encode(text)

    def spell_start(self, text: str) -> list[int]:
        return self.spell(self._model.template.reply_prefix + text)

    async def ask(self, situation: Situation, queries: Sequence[Query]) -> list[Reading]:
        """Each continuation's log-probability. Nothing runs unless every query fits."""
        if not queries:
            return []
        rendered = await asyncio.to_thread(self._render_all, situation, queries)
        readings: list[Reading] = []
        for batch in _batches(rendered):
            thoughts = await gather(
                think(self._model, situation, each.prompt(), each.query.reply_length)
                for each in batch
            )
            branches = [
                Branch([*context, *each.query.opening], each.query.continuations, each.head.images)
                for each, (context, _) in zip(batch, thoughts, strict=True)
            ]
            scores = await self._model.backend.score(branches, situation.cache_scope)
            # After a thought, what the scoring finds cached is this request's own work.
            if not readings and not self.thinks(situation):
                situation.usage.cached_tokens += min(scores[0].cached_tokens, len(batch[0]))
            readings += (
                Reading(list(map(math.fsum, each.logprobs)), thought)
                for each, (_, thought) in zip(scores, thoughts, strict=True)
            )
        heads = {id(each.head): len(each.head.tokens) for each in rendered}
        situation.usage.input_tokens += sum(heads.values()) + sum(
            len(each.tail) + len(each.query.opening) + sum(map(len, each.query.continuations))
            for each in rendered
        )
        return readings

    def _render_all(self, situation: Situation, queries: Sequence[Query]) -> list[_Rendered]:
        """Renders each query after a short stand-in, and swaps the state's tokens in."""
        stand_in = replace(_STAND_IN, budget=situation.budget)
        # The joint keeps a query's text from changing how the state's end is tokenised.
        real, short = (self._render(each, "", situation.param) for each in (situation, stand_in))
        after = shared_length([real.tokens[::-1], short.tokens[::-1]])
        head = replace(real, tokens=real.tokens[: len(real.tokens) - after])
        lead = short.tokens[: len(short.tokens) - after]
        rendered = []
        for query in queries:
            tokens = self._render(stand_in, query.text, query.param).tokens
            if tokens[: len(lead)] == lead:
                rendered.append(_Rendered(query, head, tokens[len(lead) :]))
            else:
                whole = self._render(situation, query.text, situation.param)
                rendered.append(_Rendered(query, whole, []))
            self._check_room(rendered[-1], situation.param)
        return rendered

    def _render(self, situation: Situation, text: str, param: str) -> Prompt:
        turn = f"State:\n{situation.text}{self._joint}{text}"
        pictures = [{"type": "image", "image": image} for image in situation.images]
        content = [*pictures, {"type": "text", "text": turn}] if pictures else turn
        messages: list[dict[str, Any]] = [*self._system, {"role": "user", "content": content}]
        return self._model.prompter.own(messages, param, thinks=self.thinks(situation))

    def _check_room(self, rendered: _Rendered, state_param: str) -> None:
        reasoning, limit = self._model.reasoning, self._model.backend.context_length
        needed = len(rendered) + rendered.query.reply_length
        needed += reasoning.forced_tokens + 1 if reasoning else 0
        if needed > limit:
            param, excess = rendered.query.param, needed - limit
            cause = f"the {state_param} and `{param}` need {needed} tokens, which is {excess} over"
            raise ContextLengthError(cause, limit, param=param)


def _batches(queries: Sequence[_Rendered]) -> Iterator[list[_Rendered]]:
    batch: list[_Rendered] = []
    total = 0
    for each in queries:
        stems = {tuple(tokens[:-1]) for tokens in each.query.continuations}
        size = len(each) * len(stems)
        if batch and total + size > _BATCH_TOKENS:
            yield batch
            batch, total = [], 0
        batch.append(each)
        total += size
    yield batch
