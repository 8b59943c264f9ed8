"""Turns a request into backend calls. Whatever must be refused is refused before a reply starts."""

import asyncio
import random
import uuid
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from backends.base import Branch, Chunk, Generation, Sampling, Token, TokenStream
from gateway.chat.answer import Answer, TextRules
from gateway.chat.choices import choice_grammar, choose, distribution
from gateway.chat.model import LanguageModel
from gateway.chat.reply import Deltas, PromptReplies, Reply
from schemas.chat import ChatRequest
from schemas.completions import CompletionRequest
from schemas.errors import ContextLengthError, InvalidRequestError
from schemas.generation import GenerationRequest

_SAMPLING_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
)


async def chat(model: LanguageModel, request: ChatRequest) -> Reply:
    prompt = await asyncio.to_thread(model.prompter.chat, request)
    prefix = model.prompter.reply_prefix if request.opens_turn else ""
    return Reply([await _Planner(model, request, prefix).start(prompt, first_index=0)])


async def complete(model: LanguageModel, request: CompletionRequest) -> Reply:
    encode = partial(model.prompter.plain, add_start=request.add_special_tokens)
    prompts = await asyncio.to_thread(list, map(encode, request.prompt))
    planner = _Planner(model, request, prefix="")
    replies = [await planner.start(prompt, i * request.n) for i, prompt in enumerate(prompts)]
    if not request.echo:
        return Reply(replies)
    texts = [
        text if isinstance(text, str) else model.vocabulary.decode(text) for text in request.prompt
    ]
    return Reply(replies, [text for text in texts for _ in range(request.n)])


class _Planner:
    """The settings that all of a request's prompts and answers share."""

    def __init__(self, model: LanguageModel, request: GenerationRequest, prefix: str) -> None:
        model.prompter.check_tokens(request.logit_bias, "logit_bias")
        model.prompter.check_tokens(request.stop_token_ids, "stop_token_ids")
        self._model = model
        self._request = request
        self._options = [prefix + option for option in request.guided_choice or ()]
        self._sampling = _sampling(model.defaults, request)
        self._scope = request.cache_salt if request.cache_prompt else uuid.uuid4().hex
        own_stops = frozenset() if request.ignore_eos else model.vocabulary.stop_tokens
        self._rules = TextRules(
            model.vocabulary,
            request.stop,
            own_stops | request.stop_token_ids,
            request.min_tokens,
            prefix,
        )
        self._check_stop_tokens()

    async def start(self, prompt: list[int], first_index: int) -> PromptReplies:
        request = self._request
        max_tokens = self._max_tokens(prompt)
        answers = [Answer(first_index + number, self._rules) for number in range(request.n)]
        if request.choice_logprobs:
            branch = await self._options_after(prompt)
            return PromptReplies(prompt, answers, [self._scored(branch, answers, max_tokens)])
        generation = Generation(
            prompt=prompt,
            max_tokens=max_tokens,
            stop_tokens=self._rules.stop_tokens,
            min_tokens=request.min_tokens,
            grammar=choice_grammar(self._options) if self._options else None,
            alternatives=request.alternatives,
            cache_scope=self._scope,
        )
        sources = []
        for answer, seed in zip(answers, self._seeds(), strict=True):
            seeded = replace(generation, sampling=replace(self._sampling, seed=seed))
            sources.append(_decoded(await self._model.backend.generate(seeded), answer))
        return PromptReplies(prompt, answers, sources)

    def _seeds(self) -> list[int]:
        """One for each answer. The first doesn't depend on `n`."""
        seed = self._request.seed
        # `Random` takes an integer's absolute value, which would give -7 the stream of 7.
        source = random.Random(None if seed is None else seed % 2**64)
        return [source.getrandbits(63) for _ in range(self._request.n)]

    def _max_tokens(self, prompt: list[int]) -> int:
        request, context_length = self._request, self._model.backend.context_length
        room = context_length - len(prompt)
        for param, asked in (
            ("max_tokens", request.token_limit),
            ("min_tokens", request.min_tokens),
        ):
            if (asked or 0) > room:
                cause = f"the prompt has {len(prompt)} tokens and `{param}` asks for {asked} more"
                raise ContextLengthError(cause, context_length, param=param)
        return request.token_limit or room

    def _check_stop_tokens(self) -> None:
        if len(self._rules.stop_tokens) >= len(self._model.vocabulary):
            raise InvalidRequestError("Every token is a stop token.", param="stop_token_ids")
        options = b"\0".join(option.encode() for option in self._options)
        for token in self._request.stop_token_ids:
            if (text := self._model.vocabulary.text(token)) and text in options:
                raise InvalidRequestError(
                    f"Stop token {token} would cut an option of `guided_choice` short.",
                    param="stop_token_ids",
                )

    async def _options_after(self, prompt: list[int]) -> Branch:
        in_turn = isinstance(self._request, ChatRequest)
        spelled = await asyncio.to_thread(
            self._model.prompter.replies, self._options, in_turn=in_turn
        )
        longest, context_length = max(map(len, spelled)), self._model.backend.context_length
        if len(prompt) + longest > context_length:
            cause = f"the prompt has {len(prompt)} tokens and the longest option {longest} more"
            raise ContextLengthError(cause, context_length, param="guided_choice")
        return Branch(prompt, spelled)

    async def _scored(self, branch: Branch, answers: Sequence[Answer], max_tokens: int) -> Deltas:
        """Scores every option once; each answer then reads its pick as if it were decoded."""
        (scores,) = await self._model.backend.score([branch], self._scope)
        scored = distribution(self._request.guided_choice or (), scores.logprobs)
        wants_logprobs = self._request.alternatives is not None
        for answer, seed in zip(answers, self._seeds(), strict=True):
            pick = choose(scored, self._sampling.temperature, seed)
            pairs = zip(branch.continuations[pick], scores.logprobs[pick], strict=True)
            tokens = [Token(token, logprob if wants_logprobs else None) for token, logprob in pairs]
            is_whole = len(tokens) - 1 <= max_tokens
            chunk = Chunk(
                tokens[:max_tokens], scores.cached_tokens, "stop" if is_whole else "length"
            )
            yield replace(answer.feed(chunk), choice_logprobs=scored)


def _sampling(defaults: Sampling, request: GenerationRequest) -> Sampling:
    given = {name: getattr(request, name) for name in _SAMPLING_FIELDS}
    sampling = replace(defaults, **{name: v for name, v in given.items() if v is not None})
    return sampling if (sampling.top_k or 0) > 0 else replace(sampling, top_k=None)


async def _decoded(chunks: TokenStream, answer: Answer) -> Deltas:
    async with aclosing(chunks):
        async for chunk in chunks:
            delta = answer.feed(chunk)
            yield delta
            if delta.finish_reason:
                return
