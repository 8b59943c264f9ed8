"""SGLang, through its own /generate."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from transformers import PreTrainedConfig

from backends.base import Chunk, Generation, Sampling, Token, TokenStream
from backends.remote.adapter import (
    FORGETS_COUNTS,
    Adapter,
    BatchLimits,
    NextTokens,
    Position,
    by_index,
    cut_short,
    finish_reason,
    require_whole_prompt,
    seed_of,
)
from backends.remote.skipping import Skipping
from schemas.errors import SetupError

_MAX_REPETITION_PENALTY = 2
_BAN = -1e9


class Sglang(Adapter):
    title = "SGLang"
    batch_limits = BatchLimits(positions=128)

    @property
    def skipping(self) -> Skipping:
        # As on vLLM, a new call may have a grammar to compile.
        return Skipping(cancels_for=12)

    def check(self, generation: Generation) -> None:
        sampling = generation.sampling
        if sampling.repetition_penalty > _MAX_REPETITION_PENALTY:
            raise self.refuse("repetition_penalty", f"takes at most {_MAX_REPETITION_PENALTY}")
        if generation.replied:
            self.refuse_counting(generation, FORGETS_COUNTS)
        changes = (
            *(generation.grammar, generation.min_tokens, sampling.logit_bias),
            *(sampling.presence_penalty, sampling.frequency_penalty),
            sampling.repetition_penalty != 1,
            sampling.temperature != 1 and not sampling.is_greedy,
        )
        if generation.alternatives is not None and any(changes):
            raise self.refuse(
                "logprobs",
                "reports raw ones only at temperature 0 or 1, with no constraint, bias, penalty "
                "or `min_tokens`",
            )

    def check_model(self, config: PreTrainedConfig, *, reranks: bool) -> None:
        activation = getattr(config, "sbert_ce_default_activation_function", None) or "Identity"
        if reranks and not activation.endswith("Identity"):
            raise SetupError(f"SGLang would hide this reranker's margins behind {activation}")

    async def detokenize(self, tokens: Sequence[int]) -> str:
        body = {"model": self.card.model, "tokens": tokens, "skip_special_tokens": False}
        return str((await self.link.json("/v1/detokenize", body))["text"])

    async def generate(self, generation: Generation, pauses: Collection[str]) -> TokenStream:
        count = 0
        body = _body(generation) | {"stream": True}
        last = None
        async with aclosing(self.link.events("/generate", body)) as arrivals:
            async for events in arrivals:
                tokens: list[Token] = []
                for event in events:
                    info = event["meta_info"]
                    reason = self._finish_reason(info["finish_reason"])
                    require_whole_prompt(len(generation.prompt), info["prompt_tokens"])
                    # A flag decides whether an event has all tokens so far, or only new ones.
                    if new := info["completion_tokens"] - count:
                        tokens += _last_tokens(event, new, generation.alternatives)
                        count += new
                if reason:
                    last = Chunk(tokens, info["cached_tokens"], finish_reason(reason))
                elif tokens:
                    yield Chunk(tokens, info["cached_tokens"])
        if last is None:
            raise cut_short()
        yield last

    async def next_tokens(self, positions: Sequence[Position], scope: str) -> list[NextTokens]:
        asking = Generation([], 1, Sampling(temperature=0), alternatives=0, cache_scope=scope)
        body = _body(asking) | {
            "input_ids": [position.prompt for position in positions],
            "token_ids_logprob": [position.wanted for position in positions],
        }
        results = []
        for position, reply in zip(positions, await self.link.json("/generate", body), strict=True):
            info = reply["meta_info"]
            finish_reason(self._finish_reason(info["finish_reason"]))
            require_whole_prompt(len(position), info["prompt_tokens"])
            logprobs = dict(_pairs(info["output_token_ids_logprobs"][0]))
            results.append(NextTokens(logprobs, info["cached_tokens"]))
        return results

    async def rerank(self, query: str, documents: Sequence[str]) -> list[float]:
        body = {"query": query, "documents": documents, "return_documents": False}
        return by_index(await self.link.json("/v1/rerank", body), "score", len(documents))

    def _finish_reason(self, given: Mapping[str, Any] | None) -> str | None:
        """A refusal by its scheduler, such as of a grammar, comes as an abort with a status."""
        if given and given["type"] == "abort" and given.get("status_code"):
            raise self.link.failure(given["status_code"], given)
        return str(given["type"]) if given else None


def _body(generation: Generation) -> dict[str, Any]:
    sampling = generation.sampling
    bias = {**sampling.logit_bias, **dict.fromkeys(generation.banned_tokens, _BAN)}
    return {
        "input_ids": generation.prompt,
        "return_logprob": generation.alternatives is not None,
        "top_logprobs_num": generation.alternatives or 0,
        "cache_salt": generation.cache_scope or None,
        "sampling_params": {
            "max_new_tokens": generation.max_tokens,
            "min_new_tokens": generation.min_tokens,
            # With this set, it ignores every stop token.
            "ignore_eos": not generation.stop_tokens,
            "stop_token_ids": sorted(generation.stop_tokens),
            "sampling_seed": seed_of(generation),
            "temperature": 0 if sampling.is_greedy else sampling.temperature,
            "top_k": sampling.top_k or -1,
            "top_p": sampling.top_p or 1,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "logit_bias": bias or None,
            "ebnf": generation.grammar and generation.grammar.ebnf,
        },
    }


def _last_tokens(event: Mapping[str, Any], count: int, alternatives: int | None) -> list[Token]:
    ids, info = event["output_ids"][-count:], event["meta_info"]
    if alternatives is None:
        return list(map(Token, ids))
    chosen = _pairs(info["output_token_logprobs"][-count:])
    tops = info["output_top_logprobs"][-count:] if alternatives else [()] * count
    return [
        Token(token, logprob, _pairs(top))
        for token, (_, logprob), top in zip(ids, chosen, tops, strict=True)
    ]


def _pairs(entries: Sequence[Sequence[Any]]) -> list[tuple[int, float]]:
    """Its JSON has null for minus infinity."""
    return [(token, float("-inf" if value is None else value)) for value, token, *_ in entries]
