"""A request's constraint as a grammar that its backend has accepted."""

from collections.abc import Sequence

from backends.base import Grammar
from backends.tickets import current_ticket
from gateway.chat.model import LanguageModel
from gateway.constraints.compiler import (
    choice_ebnf,
    from_gbnf,
    regex_ebnf,
    schema_ebnf,
    with_prefix_and_others,
)
from schemas.constraints import Constraint
from schemas.errors import InvalidRequestError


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
    return await prepared(
        model, with_prefix_and_others(grammar, prefix, triggers), constraint.param
    )


async def prepared(model: LanguageModel, grammar: Grammar, param: str) -> Grammar:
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
            raise unspellable(option, constraint.param)


def unspellable(option: str, param: str) -> InvalidRequestError:
    message = f"This model's tokenizer can't spell the option {option[:80]!r} exactly."
    return InvalidRequestError(message, param=param)
