"""A choice among options that are scored whole: its plan, and how a reply makes it."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from backends.base import Branch, Chunk, Sampling, Token
from gateway.chat.choices import choose, distribution, search
from gateway.chat.demands import unspellable
from gateway.chat.model import LanguageModel
from gateway.chat.option_tree import OptionTree
from gateway.chat.plan import ScoringPlan
from gateway.chat.reader import TextReader, TextRules
from gateway.chat.turn import Turn
from schemas.chat import ChatRequest
from schemas.errors import InvalidRequestError
from schemas.generation import ChoiceLogprob, GenerationRequest


async def scoring_plan(
    model: LanguageModel, request: GenerationRequest, prefix: str, *, may_call: bool
) -> ScoringPlan | None:
    """None if the request has no choice, or one that a grammar must make token by token."""
    options, is_reported = list(dict.fromkeys(request.choices)), request.choice_logprobs
    if not is_reported and (len(options) < 2 or may_call or _edits_logits(request)):
        return None
    in_turn = isinstance(request, ChatRequest)
    end = model.template.turn_end if in_turn else model.prompter.end_of_text
    texts = (prefix + option for option in options)
    spelled = await asyncio.to_thread(list, map(model.vocabulary.spell, texts))
    if end is not None and None not in spelled:
        return ScoringPlan(options, [[*(tokens or ()), end] for tokens in spelled], is_reported)
    if not is_reported:
        return None
    if end is None:
        raise InvalidRequestError("This model has no end-of-turn token to score options with.")
    raise unspellable(options[spelled.index(None)], "guided_choice")


def _edits_logits(request: GenerationRequest) -> bool:
    """Whether the request sets something that acts on single tokens, and so not on raw scores."""
    edits = request.logit_bias, request.presence_penalty, request.frequency_penalty
    return any(edits) or request.repetition_penalty not in (None, 1)


async def write_choice(turn: Turn, plan: ScoringPlan, rules: TextRules) -> None:
    """Picks an option, and reads it as if it had been decoded."""
    scored = None
    if plan.is_reported:
        pick, logprobs, scored = await _score_all(turn, plan)
    elif turn.room > 0:
        pick, logprobs = await _score_contenders(turn, plan)
    else:
        turn.emit(finish_reason="length")
        return
    spelling, alternatives = plan.spellings[pick], turn.plan.generation.alternatives
    is_whole = len(spelling) - 1 <= turn.room
    # The end of the turn counts as output only where its score is reported.
    ids = (spelling if plan.is_reported else spelling[:-1])[: turn.room]
    tokens = [
        Token(token, None if alternatives is None else logprob)
        for token, logprob in zip(ids, logprobs, strict=False)
    ]
    if alternatives:
        tokens = [await _described(turn, ids[:at], token) for at, token in enumerate(tokens)]

    async def picked() -> AsyncIterator[Chunk]:
        yield Chunk(tokens, turn.cached_tokens or 0, "stop" if is_whole else "length")

    _, finish_reason = await turn.read(TextReader(rules), picked())
    turn.emit(finish_reason=finish_reason, choice_logprobs=scored)


async def _score_all(
    turn: Turn, plan: ScoringPlan
) -> tuple[int, Sequence[float], list[ChoiceLogprob]]:
    """The pick, its tokens' log-probabilities, and every option's score."""
    generation, context = turn.plan.generation, tuple(turn.context)
    if context not in plan.started:
        branches = [Branch(context, plan.spellings, generation.images)]
        scoring = turn.plan.model.backend.score(branches, generation.cache_scope)
        plan.started[context] = asyncio.create_task(scoring)
    (scores,) = await plan.started[context]
    turn.note_cache_hit(scores.cached_tokens)
    scored = distribution(plan.options, scores.logprobs)
    pick = choose(scored, turn.sampling.temperature, turn.sampling.seed)
    return pick, scores.logprobs[pick], scored


async def _score_contenders(turn: Turn, plan: ScoringPlan) -> tuple[int, Sequence[float]]:
    """The pick and its tokens' log-probabilities."""
    generation, context = turn.plan.generation, tuple(turn.context)
    if context not in plan.trees:
        backend = turn.plan.model.backend
        # An option that runs past the context is scored as far as it fits.
        fitting = [tokens[: backend.context_length - len(context)] for tokens in plan.spellings]
        score = partial(backend.score, cache_scope=generation.cache_scope)
        plan.trees[context] = OptionTree(Branch(context, fitting, generation.images), score)
    tree = plan.trees[context]
    pick = await search(tree, turn.sampling)
    turn.note_cache_hit(tree.cached_tokens or 0)
    return pick, tree.token_logprobs(pick)


async def _described(turn: Turn, before: Sequence[int], token: Token) -> Token:
    """The token with its alternatives, which a backend reports only where it generates."""
    first, prompt = turn.plan.generation, [*turn.context, *before]
    generation = replace(
        first,
        prompt=prompt,
        replied=len(prompt) - len(first.prompt),
        max_tokens=1,
        sampling=Sampling(temperature=0),
    )
    async with aclosing(await turn.plan.model.backend.generate(generation)) as stream:
        (drawn,) = [each async for chunk in stream for each in chunk.tokens]
    # Scores are rounded differently, and a token must agree with its own entry among the best.
    logprob = dict(drawn.alternatives).get(token.id, token.logprob)
    return Token(token.id, logprob, drawn.alternatives)
