"""What a request demands of its reply, compiled: a constraint, tools, or options to score."""

import asyncio
from collections.abc import Sequence

from backends.base import Grammar
from backends.tickets import current_ticket
from gateway.chat.model import LanguageModel
from gateway.chat.plan import CallPlan, ScoringPlan
from gateway.constraints.compiler import (
    choice_ebnf,
    from_gbnf,
    regex_ebnf,
    schema_ebnf,
    with_prefix_and_others,
)
from gateway.tools.calls import calls_ebnf
from gateway.tools.formats import HERMES, NATIVE_FORMATS
from schemas.chat import ChatRequest
from schemas.constraints import Constraint
from schemas.errors import InvalidRequestError
from schemas.generation import GenerationRequest


async def answer_grammar(
    model: LanguageModel, constraint: Constraint | None, prefix: str, triggers: Sequence[str]
) -> Grammar | None:
    """The constraint after the template's prefix, or else the opening of a tool call."""
    if constraint is None:
        return None
    if constraint.kind == "choice":
        _check_spelling(model, constraint)
        grammar = Grammar(choice_ebnf(constraint.source))
    elif constraint.kind == "grammar":
        grammar = Grammar(from_gbnf(constraint.source))
    else:
        write = regex_ebnf if constraint.kind == "regex" else schema_ebnf
        grammar = await model.constraints.grammar(write, constraint.source, constraint.param)
    return await _prepared(
        model, with_prefix_and_others(grammar, prefix, triggers), constraint.param
    )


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
        grammar=await _prepared(model, grammar, "tools"),
        triggers=[str(shape.marker)] if is_marker_enough else shape.full_triggers([*parameters]),
        is_required=request.requires_call,
    )


async def scoring_plan(
    model: LanguageModel, request: GenerationRequest, prefix: str
) -> ScoringPlan | None:
    if not request.choice_logprobs:
        return None
    in_turn = isinstance(request, ChatRequest)
    if (end := model.template.turn_end if in_turn else model.prompter.end_of_text) is None:
        raise InvalidRequestError("This model has no end-of-turn token to score options with.")

    def spell(option: str) -> list[int]:
        if (tokens := model.vocabulary.spell(prefix + option)) is None:
            raise _unspellable(option, "guided_choice")
        return [*tokens, end]

    return ScoringPlan(request.choices, await asyncio.to_thread(list, map(spell, request.choices)))


async def _prepared(model: LanguageModel, grammar: Grammar, param: str) -> Grammar:
    if tenant := current_ticket().tenant:
        # Compiled grammars are cached by their text, upstream too, and a hit shows in the time.
        grammar = Grammar(f"{grammar.ebnf}\n# {tenant}\n")
    try:
        await model.backend.prepare(grammar)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"`{param}`: {error}", param=param) from error
    return grammar


def _check_spelling(model: LanguageModel, constraint: Constraint) -> None:
    for option in constraint.source:
        if not model.vocabulary.alphabet.issuperset(option.encode()):
            raise _unspellable(option, constraint.param)


def _unspellable(option: str, param: str) -> InvalidRequestError:
    message = f"This model's tokenizer can't spell the option {option[:80]!r} exactly."
    return InvalidRequestError(message, param=param)
