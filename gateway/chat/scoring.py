"""A choice among options that are scored whole: its plan, and how a reply makes it."""

import asyncio
from collections.abc import AsyncIterator

from backends.base import Branch, Chunk, Token
from gateway.chat.choices import choose, distribution
from gateway.chat.demands import unspellable
from gateway.chat.model import LanguageModel
from gateway.chat.plan import ScoringPlan
from gateway.chat.reader import TextReader, TextRules
from gateway.chat.turn import Turn
from schemas.chat import ChatRequest
from schemas.errors import InvalidRequestError
from schemas.generation import GenerationRequest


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
            raise unspellable(option, "guided_choice")
        return [*tokens, end]

    return ScoringPlan(request.choices, await asyncio.to_thread(list, map(spell, request.choices)))


async def write_choice(turn: Turn, plan: ScoringPlan, rules: TextRules) -> None:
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

    _, finish_reason = await turn.read(TextReader(rules), picked())
    turn.emit(finish_reason=finish_reason, choice_logprobs=scored)
