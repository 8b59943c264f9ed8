"""A request's constraint as a grammar that its backend has accepted."""

from collections.abc import Sequence
from dataclasses import replace

from backends.base import Grammar
from backends.tickets import current_ticket
from gateway.chat.model import LanguageModel
from gateway.constraints.compiler import (
    choice_ebnf,
    from_gbnf,
    guarded_ebnf,
    regex_ebnf,
    with_prefix_and_others,
)
from gateway.constraints.ebnf import Loose
from gateway.constraints.guard import Checks
from schemas.constraints import Constraint
from schemas.errors import InvalidRequestError


async def answer_grammar(
    model: LanguageModel, constraint: Constraint | None, prefix: str, triggers: Sequence[str]
) -> Grammar | None:
    """The constraint after the template's prefix, or else the opening of a tool call."""
    if constraint is None:
        return None
    source, param, loose = constraint.source, constraint.param, Loose(0)
    if constraint.kind == "choice":
        _check_spelling(model, constraint)
        ebnf = choice_ebnf(source)
    elif constraint.kind == "grammar":
        ebnf = from_gbnf(source)
    elif constraint.kind == "regex":
        ebnf = await model.constraints.written(regex_ebnf, source, param)
    else:
        ebnf, loose = await model.constraints.written(guarded_ebnf, source, param)
    checks = Checks(source, loose, len(prefix.encode()), triggers)
    grammar = checks.grammar(with_prefix_and_others(ebnf, prefix, triggers))
    return await prepared(model, grammar, param)


async def prepared(model: LanguageModel, grammar: Grammar, param: str) -> Grammar:
    grammar = for_tenant(grammar)
    try:
        await model.backend.prepare(grammar)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"`{param}`: {error}", param=param) from error
    return grammar


def for_tenant(grammar: Grammar) -> Grammar:
    """Compiled grammars are cached by their text, upstream too, and a hit shows in the time."""
    tenant = current_ticket().tenant
    return replace(grammar, ebnf=f"{grammar.ebnf}\n# {tenant}\n") if tenant else grammar


def _check_spelling(model: LanguageModel, constraint: Constraint) -> None:
    for option in constraint.source:
        if not model.vocabulary.alphabet.issuperset(option.encode()):
            raise unspellable(option, constraint.param)


def unspellable(option: str, param: str) -> InvalidRequestError:
    message = f"This model's tokenizer can't spell the option {option[:80]!r} exactly."
    return InvalidRequestError(message, param=param)
