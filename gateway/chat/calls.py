"""Tool calls: their plan, and how a reply writes them.

A call takes two backend calls: one for the function's name, and one for its arguments. So only the
schema of a function that is called is ever compiled, however many tools a request has.
"""

import uuid
from contextlib import aclosing

from backends.base import Grammar
from gateway.chat.demands import prepared
from gateway.chat.model import LanguageModel
from gateway.chat.plan import CallPlan
from gateway.chat.turn import Turn
from gateway.constraints.guard import Checks
from gateway.tools.calls import read_call
from gateway.tools.formats import HERMES, NATIVE_FORMATS
from gateway.tools.grammars import arguments_ebnf, names_ebnf
from gateway.tools.screening import refusal, screen
from schemas.chat import ChatRequest
from schemas.errors import BackendError, InvalidRequestError
from schemas.generation import FinishReason
from schemas.tools import FunctionCall, ToolCall

# Bounded, because a weak model may repeat a call for as long as it is allowed to.
MAX_CALLS = 16


async def call_plan(model: LanguageModel, request: ChatRequest) -> CallPlan | None:
    """The plan for a request's calls, or None if it allows none."""
    if not (functions := request.callable_functions):
        return None
    shape, constraint = model.template.call_format or HERMES, request.constraint
    parameters = {function.name: function.parameters for function in functions}
    names = None
    if len(parameters) > 1:
        names = await prepared(model, Grammar(names_ebnf(shape, parameters)), "tools")
    # Constrained text could itself start with the bare marker, unless it is JSON.
    marker = shape.marker if constraint is None or constraint.kind == "schema" else None
    plan = CallPlan(
        format=shape,
        parameters=parameters,
        names=names,
        separator=(shape.separator or "") if request.allows_several_calls else "",
        triggers=[marker] if marker else list(map(shape.head, parameters)),
        is_required=request.requires_call,
    )
    if names is None and plan.is_required:  # The reply can't start without this grammar.
        await _arguments_grammar(model, plan, functions[0].name)
    else:
        await screen(model.constraints, shape, parameters)
    return plan


async def write_calls(turn: Turn, plan: CallPlan) -> FinishReason:
    """Writes the reply's calls, and returns why it ended.

    Calls go out whole and checked. Clients would mend a cut one and take it for complete.
    """
    functions: list[FunctionCall] = []
    finish_reason: FinishReason | None = None
    while finish_reason is None and len(functions) < MAX_CALLS:
        if (name := await _write_name(turn, plan)) is None:
            finish_reason = "length"
            break
        function, finish_reason = await _write_arguments(turn, plan, name)
        functions += [function] if function else []
    for index, function in enumerate(functions):
        call_id = f"call_{uuid.uuid4().hex[:24]}"
        turn.emit(calls=[ToolCall(index=index, id=call_id, type="function", function=function)])
    return finish_reason or "tool_calls"


async def _write_name(turn: Turn, plan: CallPlan) -> str | None:
    """The function that the model chooses, or None if the reply runs out of room."""
    if plan.names is None:
        return next(iter(plan.parameters))
    text, is_whole = await _write(turn, plan.names)
    if not is_whole:
        return None
    if (name := plan.format.read_name(text)) not in plan.parameters:
        raise BackendError("The reply ended with no readable tool call.")
    return name


async def _write_arguments(
    turn: Turn, plan: CallPlan, name: str
) -> tuple[FunctionCall | None, FinishReason | None]:
    """One call unless it is cut short, and why the reply ends unless another call follows."""
    model, shape, schema = turn.plan.model, plan.format, plan.parameters[name]
    # The text is the lead, the arguments, the format's end, and perhaps the separator.
    text, is_whole = await _write(turn, await _arguments_grammar(model, plan, name))
    written = text.removeprefix(_lead(plan, name))
    if (arguments := shape.whole_arguments(written)) is None:
        if is_whole:
            raise BackendError("The reply ended with no readable tool call.")
        return None, "length"
    function = await model.constraints.run(read_call, shape, name, schema, arguments)
    if not is_whole:
        return function, "length"
    return function, "tool_calls" if written == arguments + shape.end else None


async def _arguments_grammar(model: LanguageModel, plan: CallPlan, name: str) -> Grammar:
    place = NATIVE_FORMATS.index(plan.format)
    schema, lead = plan.parameters[name], _lead(plan, name)
    source = place, schema, lead, plan.separator
    try:
        ebnf, loose = await model.constraints.written(arguments_ebnf, source, "tools")
        checks = Checks(schema, loose, len(lead.encode()))
        return await prepared(model, checks.grammar(ebnf), "tools")
    except InvalidRequestError as error:
        if error.param != "tools":
            raise
        raise refusal(name, error.__cause__) from error


def _lead(plan: CallPlan, name: str) -> str:
    """The fixed text before a call's arguments, in the backend call that writes them."""
    return plan.format.gap if plan.names else plan.format.opening(name)


async def _write(turn: Turn, grammar: Grammar) -> tuple[str, bool]:
    """The text of one backend call, and whether it reached the grammar's end."""
    vocabulary, start = turn.plan.model.vocabulary, len(turn.context)
    stream = await turn.generate(
        grammar=grammar, stop_tokens=vocabulary.stop_tokens, min_tokens=0, alternatives=None
    )
    async with aclosing(stream):
        async for chunk in stream:
            turn.note_cache_hit(chunk.cached_tokens)
            for token in chunk.tokens:
                turn.keep(token.id)
    text = vocabulary.text_of(turn.context[start:]).decode(errors="replace")
    return text, chunk.finish_reason == "stop"
