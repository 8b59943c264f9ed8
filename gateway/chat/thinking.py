"""A model's thought, within a budget. The backend knows nothing of it."""

import math
from collections.abc import Sequence
from contextlib import aclosing

from backends.tickets import current_ticket
from gateway.chat.model import LanguageModel, Reasoning
from gateway.chat.plan import ThoughtPlan
from gateway.chat.reader import TextReader, TextRules
from gateway.chat.turn import Turn

_ANSWER_RESERVE = 256
# Whitespace may come before the marker that opens a thought.
_SPARE_OPENING_TOKENS = 2
# Enough of a prompt's end to hold a marker and the whitespace after it.
_TAIL_TOKENS = 32


def prompt_tail(model: LanguageModel, prompt: Sequence[int]) -> str:
    return model.vocabulary.decode(prompt[-_TAIL_TOKENS:]).rstrip()


class Thought:
    def __init__(self, turn: Turn, reasoning: Reasoning, plan: ThoughtPlan) -> None:
        self._turn = turn
        self._reasoning = reasoning
        self._plan = plan
        self._model = model = turn.plan.model
        calls = turn.plan.calls
        self._call_marker = calls.format.marker if calls else None
        markers = [reasoning.markers.end, *filter(None, [self._call_marker])]
        self._reader = TextReader(
            TextRules(
                model.vocabulary,
                stop_tokens=model.vocabulary.stop_tokens,
                markers=markers,
                marker_tokens=reasoning.marker_tokens | model.single_tokens(markers),
                erased=[reasoning.markers.start],
                trims_start=True,
            )
        )
        # A backend that stops at the marker computes nothing that would have to be undone.
        self._stop_tokens = model.vocabulary.stop_tokens | model.single_tokens(markers)

    @property
    def led_to_call(self) -> bool:
        return self._call_marker is not None and self._reader.marker == self._call_marker

    async def think(self) -> bool:
        """Returns whether there was a thought. Afterwards the context is ready for the answer."""
        turn, reader = self._turn, self._reader
        if not self._plan.is_open:
            if not await self._model_opens():
                return False
            turn.context += self._reasoning.opening
        soft, hard = self._limits()
        await self._read(soft, self._stop_tokens)
        if not reader.has_ended and not reader.is_at_line_start:
            await self._read(hard - soft, self._stop_tokens | self._reasoning.line_ends)

        is_unfinished = not reader.has_ended and self._plan.budget is None
        if not reader.has_ended and self._plan.budget:
            current_ticket().budgets_hit += 1
        if reader.saw_stop_token:
            turn.context.pop()
            turn.reasoning_tokens -= 1
        if is_unfinished or reader.saw_stop_token:
            turn.emit(reasoning=reader.flush().rstrip())
        if not is_unfinished:
            self._close()
        return True

    def _limits(self) -> tuple[int, int]:
        """After how many tokens the next line end closes the thought, and when it closes anyway."""
        budget, room = self._plan.budget, self._turn.room
        if budget is None:
            return room, room
        if budget == 0:
            return 0, 0
        most = room - min(_ANSWER_RESERVE, math.ceil(room / 2))
        if scoring := self._turn.plan.scoring:
            # Every option is scored whole, so the longest must still fit the context.
            unused = self._model.backend.context_length - len(self._turn.context)
            needed = self._reasoning.forced_tokens + max(map(len, scoring.spellings))
            most = max(0, min(most, unused - needed))
        if budget + self._grace(budget) <= most:
            return budget, budget + self._grace(budget)
        return min(budget, max(0, most - self._grace(most))), most

    def _grace(self, budget: int) -> int:
        # Rounded first: 30 * 0.1 is a hair more than 3.
        return max(1, math.ceil(round(budget * self._reasoning.grace, 6)))

    async def _model_opens(self) -> bool:
        """Looks at the model's first tokens, and keeps none. A seed gives the same ones again."""
        turn, start = self._turn, self._reasoning.markers.start
        before, text = len(turn.context), ""
        for _ in range(len(start) + _SPARE_OPENING_TOKENS):
            stream = await turn.generate(1, **self._free(frozenset()), banned_tokens=frozenset())
            async with aclosing(stream):
                chunk = await anext(stream)
            turn.note_cache_hit(chunk.cached_tokens)
            turn.context += [token.id for token in chunk.tokens]
            text = self._model.vocabulary.decode(turn.context[before:]).lstrip()
            if len(text) >= len(start) or not start.startswith(text):
                break
        del turn.context[before:]
        return text.startswith(start)

    async def _read(self, limit: int, stop_tokens: frozenset[int]) -> None:
        turn, reader = self._turn, self._reader
        if limit < 1:
            return
        banned = self._model.single_tokens([self._reasoning.markers.start])
        stream = await turn.generate(limit, **self._free(stop_tokens), banned_tokens=banned)
        async with aclosing(stream):
            async for chunk in stream:
                turn.note_cache_hit(chunk.cached_tokens)
                for token in chunk.tokens:
                    turn.keep(token.id)
                    turn.reasoning_tokens += 1
                    turn.emit(reasoning=reader.feed(token))
                    if reader.has_ended:
                        return

    @staticmethod
    def _free(stop_tokens: frozenset[int]) -> dict[str, object]:
        """A request's grammar, stops and log-probabilities are for its answer alone."""
        return {"stop_tokens": stop_tokens, "grammar": None, "min_tokens": 0, "alternatives": None}

    def _close(self) -> None:
        turn, reader, reasoning = self._turn, self._reader, self._reasoning
        marker_tokens = turn.take_back(reader.unread_bytes)
        turn.reasoning_tokens -= marker_tokens
        if reader.marker != reasoning.markers.end:
            turn.produced -= marker_tokens
        last = self._model.vocabulary.decode(turn.context[-1:])
        ends_line = turn.reasoning_tokens > 0 and last.endswith("\n")
        if reader.marker == reasoning.markers.end:
            turn.context += reasoning.ending
        elif reader.is_at_line_start or reader.has_ended:
            turn.context += reasoning.closing_after_line if ends_line else reasoning.closing
        else:
            turn.context += reasoning.closing_after_cut
