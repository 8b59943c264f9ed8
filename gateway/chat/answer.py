"""The course of one reply: a thought if there is one, then text or a scored choice, then calls."""

from contextlib import aclosing
from dataclasses import replace

from gateway.chat.calls import write_calls
from gateway.chat.empty_arrays import turn_grammar
from gateway.chat.reader import TextReader, TextRules
from gateway.chat.scoring import write_choice
from gateway.chat.thinking import Thought
from gateway.chat.turn import Turn
from gateway.constraints.validation import violation
from schemas.errors import BackendError
from schemas.generation import FinishReason


async def answer(turn: Turn) -> None:
    plan, rules = turn.plan, turn.plan.rules
    must_call = plan.calls is not None and plan.calls.is_required
    if plan.thought and plan.model.reasoning:
        thought = Thought(turn, plan.model.reasoning, plan.thought)
        if await thought.think():
            must_call |= thought.led_to_call
            rules = replace(rules, trims_start=plan.is_free_text)
    if plan.scoring:
        await write_choice(turn, plan.scoring, rules)
        return
    finish_reason = None if must_call else await _write(turn, rules)
    if finish_reason is None and plan.calls:
        finish_reason = await write_calls(turn, plan.calls)
    turn.emit(finish_reason=finish_reason)


async def _write(turn: Turn, rules: TextRules) -> FinishReason | None:
    """Returns None when the text gives way to a tool call."""
    plan, reader = turn.plan, TextReader(rules)
    # A grammar knows only the model's own stop tokens, and ends at a call's opening by itself.
    markers = () if plan.generation.grammar else rules.markers
    stops = rules.stop_tokens | plan.model.single_tokens(markers)
    stream = await turn.generate(stop_tokens=stops, grammar=await turn_grammar(turn))
    async with aclosing(stream):
        text, finish_reason = await turn.read(reader, stream)
    if reader.marker is not None:
        # The grammar of calls starts at the marker, so it is written again.
        turn.produced -= turn.take_back(reader.unread_bytes)
        return None
    is_checked = finish_reason == "stop" and plan.schema is not None
    if is_checked and (fault := await plan.model.constraints.run(violation, plan.schema, text)):
        raise BackendError(f"The reply breaks its schema: {fault}")
    return finish_reason
