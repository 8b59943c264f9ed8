"""Asks a model whether it means an empty array, where its tokenizer has no token for `[]`.

After a bare `[`, a model mostly wants a line break. Among the tokens that the grammar leaves it,
`]` then often wins, however unlikely it is.
"""

import random
from dataclasses import replace

from backends.base import Grammar
from gateway.chat.choices import softmax
from gateway.chat.demands import for_tenant
from gateway.chat.turn import Turn
from gateway.constraints.detours import without_empty_array

_LINE_BREAKS = [b"\n" + b" " * indent for indent in range(5)]


async def turn_grammar(turn: Turn) -> Grammar | None:
    """The plan's grammar, less the reply `[]` if the model would rather break the line."""
    plan, sampling = turn.plan, turn.sampling
    grammar, schema, prefix = plan.generation.grammar, plan.schema, plan.rules.prefix
    if not (grammar and isinstance(schema, dict) and schema.get("type") == "array"):
        return grammar
    tokens = plan.model.vocabulary.spell(prefix + "[]") or []
    if schema.get("minItems") or not 1 < len(tokens) <= turn.room:
        return grammar
    ids = plan.model.vocabulary.ids
    rivals = [[*tokens[:-1], ids[text]] for text in _LINE_BREAKS if text in ids]
    chance = softmax([each[-1] for each in await turn.score([tokens, *rivals])])[0]
    if chance >= (0.5 if sampling.is_greedy else random.Random(sampling.seed).random()):
        return grammar
    source = grammar.ebnf, prefix
    ebnf = await plan.model.constraints.written(without_empty_array, source, "schema")
    return for_tenant(replace(grammar, ebnf=ebnf)) if ebnf else grammar
