"""The course of one reply: a thought if there is one, then text or a scored choice, then calls."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace

from backends.base import Branch, Chunk, Token
from gateway.chat.choices import choose, distribution
from gateway.chat.plan import CallPlan, ScoringPlan
from gateway.chat.reader import TextReader, TextRules
from gateway.chat.thinking import Thought
from gateway.chat.turn import Turn
from gateway.constraints.validation import violation
from gateway.tools.calls import read_calls
from schemas.errors import BackendError
from schemas.generation import FinishReason
from schemas.tools import ToolCall


async def answer(turn: Turn) -> None:
    plan, rules = turn.plan, turn.plan.rules
    must_call = plan.calls is not None and plan.calls.is_required
    if plan.thought and plan.model.reasoning:
        thought = Thought(turn, plan.model.reasoning, plan.thought)
        if await thought.think():
            must_call |= thought.led_to_call
            rules = replace(rules, trims_start=plan.is_free_text)
    if plan.scoring:
        await _score(turn, plan.scoring, rules)
        return
    finish_reason = None if must_call else await _write(turn, rules)
    if finish_reason is None and plan.calls:
        finish_reason = await _call(turn, plan.calls)
    turn.emit(finish_reason=finish_reason)


async def _write(turn: Turn, rules: TextRules) -> FinishReason | None:
    """Returns None when the text gives way to a tool call."""
    plan, reader = turn.plan, TextReader(rules)
    # A grammar knows only the model's own stop tokens, and ends at a call's opening by itself.
    markers = () if plan.generation.grammar else rules.markers
    stops = rules.stop_tokens | plan.model.single_tokens(markers)
    async with aclosing(await turn.generate(stop_tokens=stops)) as stream:
        text, finish_reason = await _read(turn, reader, stream)
    if reader.marker is not None:
        # The grammar of calls starts at the marker, so it is written again.
        turn.produced -= turn.take_back(reader.unread_bytes)
        return None
    is_checked = finish_reason == "stop" and plan.schema is not None
    if is_checked and (fault := await plan.model.constraints.run(violation, plan.schema, text)):
        raise BackendError(f"The reply breaks its schema: {fault}")
    return finish_reason


async def _read(
    turn: Turn, reader: TextReader, stream: AsyncIterator[Chunk]
) -> tuple[str, FinishReason]:
    pieces: list[str] = []
    async for chunk in stream:
        turn.note_cache_hit(chunk.cached_tokens)
        text = ""
        for token in chunk.tokens:
            turn.keep(token.id)
            text += reader.feed(token)
            if reader.has_ended:
                break
        finish_reason = "stop" if reader.has_ended else chunk.finish_reason
        pieces.append(text + reader.flush() if finish_reason else text)
        turn.emit(text=pieces[-1], tokens=reader.take_tokens())
        if finish_reason:
            return "".join(pieces), finish_reason
    raise BackendError("The backend's stream ended before the reply did.")


async def _call(turn: Turn, plan: CallPlan) -> FinishReason:
    """Calls go out whole and checked. Clients would mend a cut one and take it for complete."""
    model, start = turn.plan.model, len(turn.context)
    stops = model.vocabulary.stop_tokens
    stream = await turn.generate(
        grammar=plan.grammar, stop_tokens=stops, min_tokens=0, alternatives=None
    )
    async with aclosing(stream):
        async for chunk in stream:
            turn.note_cache_hit(chunk.cached_tokens)
            for token in chunk.tokens:
                turn.keep(token.id)
    text = model.vocabulary.text_of(turn.context[start:]).decode(errors="replace")
    functions = await model.constraints.run(read_calls, plan.format, plan.parameters, text)
    for index, function in enumerate(functions):
        call_id = f"call_{uuid.uuid4().hex[:24]}"
        turn.emit(calls=[ToolCall(index=index, id=call_id, type="function", function=function)])
    if chunk.finish_reason != "stop":
        return "length"
    if not functions:
        raise BackendError("The reply ended with no readable tool call.")
    return "tool_calls"


async def _score(turn: Turn, plan: ScoringPlan, rules: TextRules) -> None:
    """Scores every option, and reads the pick as if it had been decoded."""
    generation, context = turn.plan.generation, tuple(turn.context)
    if context not in plan.started:
        branches = [Branch(context, plan.spellings, generation.images)]
        scoring = turn.plan.model.backend.score(branches, generation.cache_scope)
        plan.started[context] = asyncio.create_task(scoring)
    (scores,) = await plan.started[context]
    scored = distribution(plan.options, scores.logprobs)
    pick = choose(scored, turn.sampling.temperature, turn.sampling.seed)
    tokens = [
        Token(token, None if generation.alternatives is None else logprob)
        for token, logprob in zip(plan.spellings[pick], scores.logprobs[pick], strict=True)
    ]
    is_whole = len(tokens) - 1 <= turn.room

    async def picked() -> AsyncIterator[Chunk]:
        yield Chunk(tokens[: turn.room], scores.cached_tokens, "stop" if is_whole else "length")

    _, finish_reason = await _read(turn, TextReader(rules), picked())
    turn.emit(finish_reason=finish_reason, choice_logprobs=scored)
