"""Turns a request into a plan. Whatever must be refused is refused before a reply starts."""

import asyncio
import random
import uuid
from dataclasses import replace
from functools import partial

from backends.base import Generation, Sampling
from backends.vision import Prompt
from gateway.chat.calls import call_plan
from gateway.chat.demands import answer_grammar
from gateway.chat.model import LanguageModel
from gateway.chat.plan import CallPlan, Plan, ThoughtPlan
from gateway.chat.reader import TextRules
from gateway.chat.reply import PlannedReply, Reply
from gateway.chat.scoring import scoring_plan
from gateway.chat.thinking import prompt_tail
from schemas.chat import ChatRequest
from schemas.completions import CompletionRequest
from schemas.errors import ContextLengthError, InvalidRequestError
from schemas.generation import GenerationRequest

_SAMPLING_FIELDS = (
    *("temperature", "top_k", "top_p", "min_p", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


async def chat(model: LanguageModel, request: ChatRequest) -> Reply:
    prompt = await model.prompter.chat_soon(request)
    thought = _thought_plan(model, request, prompt.tokens)
    prefix = model.template.reply_prefix if request.opens_turn and not thought else ""
    plan = await _plan(model, request, prompt, prefix, thought, await call_plan(model, request))
    return PlannedReply([_without_markers(plan)])


async def complete(model: LanguageModel, request: CompletionRequest) -> Reply:
    encode = partial(model.prompter.plain, add_start=request.add_special_tokens)
    prompts = await asyncio.to_thread(list, map(encode, request.prompt))
    plans = [await _plan(model, request, Prompt(prompt)) for prompt in prompts]
    echoed = request.prompt if request.echo else []
    texts = [text if isinstance(text, str) else model.vocabulary.decode(text) for text in echoed]
    return PlannedReply(plans, [text for text in texts for _ in range(request.n)])


async def _plan(
    model: LanguageModel,
    request: GenerationRequest,
    prompt: Prompt,
    prefix: str = "",
    thought: ThoughtPlan | None = None,
    calls: CallPlan | None = None,
) -> Plan:
    model.prompter.check_tokens(request.logit_bias, "logit_bias")
    stop_tokens = _stop_tokens(model, request)
    constraint = request.constraint
    triggers = calls.triggers if calls else []
    scoring = await scoring_plan(model, request, prefix, may_call=calls is not None)
    needed = model.reasoning.forced_tokens if thought and model.reasoning else 0
    if scoring and scoring.is_reported:
        longest = max(map(len, scoring.spellings))
        _require_room(
            model, prompt.tokens, needed + longest, "guided_choice", "the longest option needs"
        )
    generation = Generation(
        prompt=prompt.tokens,
        images=prompt.images,
        max_tokens=_max_tokens(model, request, prompt.tokens, needed),
        sampling=_sampling(model.defaults, request),
        stop_tokens=stop_tokens,
        min_tokens=request.min_tokens,
        grammar=None if scoring else await answer_grammar(model, constraint, prefix, triggers),
        alternatives=request.alternatives,
        cache_scope=request.cache_salt if request.cache_prompt else uuid.uuid4().hex,
    )
    await model.backend.check(replace(generation, replied=int(bool(thought or calls))))
    rules = TextRules(
        model.vocabulary,
        stop_strings=request.stop,
        stop_tokens=stop_tokens,
        min_tokens=request.min_tokens,
        markers=triggers,
        markers_only_open=constraint is not None,
        marker_tokens=model.single_tokens(triggers),
        prefix=prefix,
    )
    schema = constraint.source if constraint and constraint.kind == "schema" else None
    return Plan(model, generation, _seeds(request), rules, schema, thought, calls, scoring)


def _thought_plan(
    model: LanguageModel, request: ChatRequest, prompt: list[int]
) -> ThoughtPlan | None:
    """None if the reply has no thought, so that any budget is already met."""
    if model.reasoning is None:
        return None
    markers = model.reasoning.markers
    tail = prompt_tail(model, prompt)
    if request.opens_turn:
        is_open = tail.endswith(markers.start)
    else:
        continued = request.messages[-1].text if request.continue_final_message else ""
        is_open = continued.rfind(markers.start) > continued.rfind(markers.end)
    if not is_open and (tail.endswith(markers.end) or not request.opens_turn):
        return None
    return ThoughtPlan(request.budget, is_open)


def _without_markers(plan: Plan) -> Plan:
    """A reply has one thought, so its answer can neither open nor close another."""
    if (reasoning := plan.model.reasoning) is None:
        return plan
    markers = [reasoning.markers.start, reasoning.markers.end]
    generation = replace(plan.generation, banned_tokens=plan.model.single_tokens(markers))
    # Erasing a marker that was spelled in pieces could break a constraint.
    rules = replace(plan.rules, erased=markers if plan.is_free_text else ())
    return replace(plan, generation=generation, rules=rules)


def _sampling(defaults: Sampling, request: GenerationRequest) -> Sampling:
    given = {name: getattr(request, name) for name in _SAMPLING_FIELDS}
    given["is_repeatable"] = request.seed is not None
    sampling = replace(defaults, **{name: v for name, v in given.items() if v is not None})
    return sampling if (sampling.top_k or 0) > 0 else replace(sampling, top_k=None)


def _seeds(request: GenerationRequest) -> list[int]:
    """One for each reply. The first doesn't depend on `n`."""
    # `Random` takes an integer's absolute value, which would give -7 the stream of 7.
    source = random.Random(None if request.seed is None else request.seed % 2**64)
    return [source.getrandbits(63) for _ in range(request.n)]


def _max_tokens(
    model: LanguageModel, request: GenerationRequest, prompt: list[int], forced: int
) -> int:
    """`forced` tokens are kept free for the text that we put around a thought."""
    for param, asked in (("max_tokens", request.token_limit), ("min_tokens", request.min_tokens)):
        _require_room(model, prompt, asked or 0, param, f"`{param}` asks for")
    _require_room(model, prompt, forced + 1, "messages", "a reply with a thought needs")
    room = model.backend.context_length - len(prompt) - forced
    return min(request.token_limit or room, room)


def _require_room(
    model: LanguageModel, prompt: list[int], tokens: int, param: str, reason: str
) -> None:
    if len(prompt) + tokens > model.backend.context_length:
        cause = f"the prompt has {len(prompt)} tokens and {reason} {tokens} more"
        raise ContextLengthError(cause, model.backend.context_length, param=param)


def _stop_tokens(model: LanguageModel, request: GenerationRequest) -> frozenset[int]:
    vocabulary, given = model.vocabulary, request.stop_token_ids
    model.prompter.check_tokens(given, "stop_token_ids")
    if len(given) > len(vocabulary) // 2:
        raise InvalidRequestError("Most tokens would be stop tokens.", param="stop_token_ids")
    if constraint := request.constraint:
        options = b"\0".join(option.encode() for option in request.choices)
        for token in given:
            if (text := vocabulary.text(token)) and (not options or text in options):
                raise InvalidRequestError(
                    f"Stop token {token} would cut a reply short of `{constraint.param}`.",
                    param="stop_token_ids",
                )
    return given if request.ignore_eos else given | vocabulary.stop_tokens
