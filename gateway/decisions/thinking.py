"""A thought before a decision, under the same rules as one before a chat reply."""

from backends.base import Generation
from backends.vision import Prompt
from gateway.chat.model import LanguageModel
from gateway.chat.plan import Plan, ThoughtPlan
from gateway.chat.reader import TextRules
from gateway.chat.thinking import Thought, prompt_tail
from gateway.chat.turn import Delta, Turn
from gateway.decisions.readouts.base import Situation

# The thought is sampled, as such models need, but a repeated request should get the same one.
_SEED = 0


def can_think(model: LanguageModel) -> bool:
    """Markers are not enough: a template may close the thought whatever it is asked for."""
    if model.reasoning is None:
        return False
    prompt = model.prompter.own([{"role": "user", "content": "N/A"}], "question", thinks=True)
    return not prompt_tail(model, prompt.tokens).endswith(model.reasoning.markers.end)


async def think(
    model: LanguageModel, situation: Situation, prompt: Prompt, reply_length: int
) -> tuple[list[int], str]:
    """The context, ready for an answer, and the thought. One that is open is always closed."""
    if (reasoning := model.reasoning) is None:
        return prompt.tokens, ""
    tokens, tail = prompt.tokens, prompt_tail(model, prompt.tokens)
    if not tail.endswith(reasoning.markers.start):
        if not situation.budget or tail.endswith(reasoning.markers.end):
            return tokens, ""
        # The question is worded for a thought, so the model isn't left to skip it.
        tokens = [*tokens, *reasoning.opening]
    room = (
        model.backend.context_length - len(prompt.tokens) - reasoning.forced_tokens - reply_length
    )
    generation = Generation(
        tokens, room, model.defaults, cache_scope=situation.cache_scope, images=prompt.images
    )
    deltas: list[Delta] = []
    turn = Turn(
        0, Plan(model, generation, [_SEED], TextRules(model.vocabulary)), _SEED, deltas.append
    )
    budget = room if situation.budget < 0 else situation.budget
    await Thought(turn, reasoning, ThoughtPlan(budget, is_open=True)).think()
    situation.usage.reasoning_tokens += turn.reasoning_tokens
    return turn.context, "".join(delta.reasoning for delta in deltas)
