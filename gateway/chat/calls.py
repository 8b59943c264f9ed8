"""Tool calls: their plan, and how a reply writes them."""

import uuid
from contextlib import aclosing

from gateway.chat.demands import prepared
from gateway.chat.model import LanguageModel
from gateway.chat.plan import CallPlan
from gateway.chat.turn import Turn
from gateway.tools.calls import calls_ebnf, read_calls
from gateway.tools.formats import HERMES, NATIVE_FORMATS
from schemas.chat import ChatRequest
from schemas.errors import BackendError
from schemas.generation import FinishReason
from schemas.tools import ToolCall


async def call_plan(model: LanguageModel, request: ChatRequest) -> CallPlan | None:
    if not (functions := request.callable_functions):
        return None
    shape = model.template.call_format or HERMES
    parameters = {function.name: function.parameters for function in functions}
    source = NATIVE_FORMATS.index(shape), parameters, request.allows_several_calls
    grammar = await model.constraints.grammar(calls_ebnf, source, "tools")
    # Constrained text could itself start with the bare marker.
    is_marker_enough = shape.marker is not None and request.constraint is None
    return CallPlan(
        format=shape,
        parameters=parameters,
        grammar=await prepared(model, grammar, "tools"),
        triggers=[str(shape.marker)] if is_marker_enough else shape.full_triggers([*parameters]),
        is_required=request.requires_call,
    )


async def write_calls(turn: Turn, plan: CallPlan) -> FinishReason:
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
