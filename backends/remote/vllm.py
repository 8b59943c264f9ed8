"""vLLM, through its OpenAI routes with token ids in and out."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from backends.base import Chunk, Generation, Sampling, Token, TokenStream
from backends.remote.adapter import (
    FORGETS_COUNTS,
    Adapter,
    BatchLimits,
    NextTokens,
    Position,
    best,
    by_index,
    cut_short,
    finish_reason,
    require_whole_prompt,
    seed_of,
)
from backends.remote.skipping import Skipping
from backends.tickets import current_ticket
from backends.vocabulary import shared_length
from schemas.errors import InvalidRequestError

# vLLM's own limits.
_MAX_SCORED = 128
_MAX_STOP_TOKENS = 64
_MAX_BIASED = 1024
_MAX_TEMPERATURE = 2


class Vllm(Adapter):
    title = "vLLM"
    # Every position of a request reports every wanted token, so the reply grows as their product.
    batch_limits = BatchLimits(positions=32, wanted=_MAX_SCORED)

    @property
    def skipping(self) -> Skipping:
        # It finds stop strings outside its core, so a pause would be no better than a cancel.
        # A new call computes the last cache block again, and may have a grammar to compile.
        return Skipping(cancels_for=12)

    def check(self, generation: Generation) -> None:
        if generation.sampling.temperature > _MAX_TEMPERATURE:
            raise self.refuse("temperature", f"takes at most {_MAX_TEMPERATURE}")
        if generation.grammar and generation.alternatives is not None:
            raise self.refuse("logprobs", "reports them after a constraint's mask, and not raw")
        if generation.replied:
            self.refuse_counting(generation, FORGETS_COUNTS)
        if generation.min_tokens and len(generation.stop_tokens) > _MAX_STOP_TOKENS:
            raise self.refuse("min_tokens", f"holds back at most {_MAX_STOP_TOKENS} stop tokens")

    async def detokenize(self, tokens: Sequence[int]) -> str:
        reply = await self.link.json("/detokenize", {"model": self.card.model, "tokens": tokens})
        return str(reply["prompt"])

    async def generate(self, generation: Generation, pauses: Collection[str]) -> TokenStream:
        try:
            async with aclosing(self._generate(generation)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except InvalidRequestError as error:
            # With speculative decoding it takes no bias. The caller still checks for bans.
            if not generation.banned_tokens or "speculative" not in str(error):
                raise
            unbanned = replace(generation, banned_tokens=frozenset())
            async with aclosing(self._generate(unbanned)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def _generate(self, generation: Generation) -> TokenStream:
        body = self._body(generation) | {"stream": True, "stream_options": {"include_usage": True}}
        tokens: list[Token] = []
        reason, cached = None, 0
        async with aclosing(self.link.events("/v1/completions", body)) as arrivals:
            async for events in arrivals:
                for event in events:
                    for choice in event["choices"]:
                        tokens += _tokens(choice, generation.alternatives)
                        reason = finish_reason(choice.get("finish_reason"))
                    if usage := event.get("usage"):
                        cached = _cached_tokens(len(generation.prompt), usage)
                # The last tokens wait for the usage, which also leaves the connection reusable.
                if tokens and not reason:
                    yield Chunk(tokens, cached)
                    tokens = []
        if reason is None:
            raise cut_short()
        yield Chunk(tokens, cached, reason)

    async def next_tokens(self, positions: Sequence[Position], scope: str) -> list[NextTokens]:
        prompts = [position.prompt for position in positions]
        wanted = sorted({token for position in positions for token in position.wanted})
        body = self._body(Generation([], 1, Sampling(temperature=0), cache_scope=scope))
        body |= {"prompt": prompts, "logprobs": 1, "logprob_token_ids": wanted}
        # With this set, each choice would repeat its prompt.
        reply = await self.link.json("/v1/completions", body | {"return_token_ids": False})
        tops = {each["index"]: each["logprobs"]["top_logprobs"][0] for each in reply["choices"]}
        # It counts the last prompt's cached tokens only. The others found what they share of those.
        cached = prompts[-1][: _cached_tokens(sum(map(len, prompts)), reply["usage"])]
        return [
            NextTokens(_by_id(tops[at]), shared_length([prompt, cached]))
            for at, prompt in enumerate(prompts)
        ]

    async def rerank(self, query: str, documents: Sequence[str]) -> list[float]:
        body = {"model": self.card.model, "query": query, "documents": documents}
        reply = await self.link.json(
            "/v2/rerank",
            body | {"use_activation": False, "cache_salt": current_ticket().tenant or None},
        )
        return by_index(reply["results"], "relevance_score", len(documents))

    def _body(self, generation: Generation) -> dict[str, Any]:
        """Every value is sent, since the server has defaults of its own."""
        sampling, stops = generation.sampling, generation.stop_tokens
        bans = sorted(generation.banned_tokens)[: max(0, _MAX_BIASED - len(sampling.logit_bias))]
        return {
            "model": self.card.model,
            "prompt": generation.prompt,
            "max_tokens": generation.max_tokens,
            "min_tokens": generation.min_tokens,
            "ignore_eos": True,
            "stop_token_ids": sorted(stops) if len(stops) <= _MAX_STOP_TOKENS else [],
            "seed": None if sampling.is_greedy else seed_of(generation),
            "temperature": 0 if sampling.is_greedy else sampling.temperature,
            "top_k": sampling.top_k or 0,
            "top_p": sampling.top_p or 1,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "logit_bias": {**sampling.logit_bias, **dict.fromkeys(bans, -100)} or None,
            "structured_outputs": generation.grammar and {"grammar": generation.grammar.ebnf},
            "logprobs": generation.alternatives,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "cache_salt": generation.cache_scope or None,
        }


def _tokens(choice: Mapping[str, Any], alternatives: int | None) -> list[Token]:
    if alternatives is None or not choice["token_ids"]:
        return list(map(Token, choice["token_ids"]))
    tops = map(_by_id, choice["logprobs"]["top_logprobs"])
    return [
        Token(token, top[token], best(top, alternatives))
        for token, top in zip(choice["token_ids"], tops, strict=True)
    ]


def _by_id(top: Mapping[str, float]) -> dict[int, float]:
    return {int(name.removeprefix("token_id:")): logprob for name, logprob in top.items()}


def _cached_tokens(length: int, usage: Mapping[str, Any]) -> int:
    require_whole_prompt(length, usage["prompt_tokens"])
    return (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
