"""llama.cpp's server, through its own /completion."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from backends.base import Chunk, Generation, Grammar, Sampling, Token, TokenStream
from backends.remote.adapter import (
    Adapter,
    BatchLimits,
    NextTokens,
    Position,
    best,
    by_index,
    cut_short,
    require_whole_prompt,
    seed_of,
)
from backends.remote.gbnf import to_gbnf
from backends.remote.skipping import Skipping
from backends.vocabulary import Vocabulary
from schemas.errors import InvalidRequestError, SetupError

# A list of the whole vocabulary is megabytes of JSON, so shorter ones are tried first.
_LIST_LENGTHS = (256, 4096)
_WHOLE_LIST = 2**30
# That list takes about as long as this many requests for one token each.
_MOST_FORCED = 16
_FORCING_BIAS, _BAN_BIAS = 1e4, 1e9
_LONGEST_CHARACTER = 4
_UNLIKELY_TEXT = "~Q~"
_FINAL_FIELDS = ["stop", "stop_type", "tokens_evaluated", "timings", "completion_probabilities"]


class LlamaCpp(Adapter):
    title = "llama.cpp"
    # Each slot has a cache of its own, so a second one would compute the prompt again.
    batch_limits = BatchLimits(positions=1, at_once=1)

    @property
    def skipping(self) -> Skipping:
        # A cancelled call would still hold its slot, and with it the cache, when the next came.
        return Skipping(pauses=not self.has_tenants)

    @property
    def _meta(self) -> Mapping[str, Any]:
        return self.card.entry.get("meta") or {}

    def check(self, generation: Generation) -> None:
        self.refuse_counting(generation, "would count the prompt's tokens too")
        if generation.cache_scope and not self.has_tenants:
            raise self.refuse(
                "cache_salt", "has one cache for all, so no `cache_prompt: false` either"
            )

    def check_model(self, config: PreTrainedConfig, *, reranks: bool) -> None:
        width = getattr(config.get_text_config(), "hidden_size", None)
        # Some vision models' inputs are several states wide.
        if width and self._meta.get("n_embd", width) % width:
            raise SetupError(f"its model is {self._meta['n_embd']} wide, and ours {width}")
        if reranks and config.model_type == "qwen3":
            raise SetupError("llama.cpp gives this reranker's probabilities, and not its margins")
        if reranks and getattr(config, "type_vocab_size", 1) > 1:
            raise SetupError("llama.cpp ignores token types, so this reranker's scores are wrong")

    async def check_grammar(self, grammar: Grammar) -> None:
        """Given one that it can't parse, llama.cpp may just write freely."""
        asking = Generation([0], len(_UNLIKELY_TEXT), Sampling(temperature=0))
        body = self._body(asking) | {"grammar": to_gbnf(grammar.ebnf, f'"{_UNLIKELY_TEXT}"')}
        reply = await self.link.json("/completion", body | {"response_fields": ["content"]})
        if not reply["content"].startswith(_UNLIKELY_TEXT):
            raise InvalidRequestError(
                "This model's llama.cpp can't enforce it. It has no left recursion and no "
                "lookahead, and repeats a part at most 2,000 times."
            )

    async def detokenize(self, tokens: Sequence[int]) -> str:
        if max(tokens) >= (size := self._meta.get("n_vocab", max(tokens) + 1)):
            raise SetupError(f"its model has only {size} tokens")
        return str((await self.link.json("/detokenize", {"tokens": tokens}))["content"])

    async def generate(self, generation: Generation, pauses: Collection[str]) -> TokenStream:
        asked = generation
        if generation.min_tokens:  # It has no such field, so those tokens are a call of their own.
            bans = generation.banned_tokens | generation.stop_tokens
            # It never sends a part of a character, so the call runs on to the end of one.
            most = min(generation.max_tokens, generation.min_tokens + _LONGEST_CHARACTER)
            asked = replace(generation, max_tokens=most, banned_tokens=bans)
        body = self._body(asked) | {"stream": True, "timings_per_token": True}
        if pauses:
            body["stop"] = sorted(pauses)
        context, count, last = list(generation.prompt), 0, None
        async with aclosing(self.link.events("/completion", body)) as arrivals:
            async for events in arrivals:
                tokens: list[Token] = []
                for event in events:
                    require_whole_prompt(len(generation.prompt), event["tokens_evaluated"])
                    cached = event["timings"]["cache_n"]
                    if event["stop"]:
                        is_cut = event["stop_type"] == "limit"
                        is_over = is_cut and asked.max_tokens == generation.max_tokens
                        last = Chunk(tokens, cached, "length" if is_over else "stop")
                        break
                    missed = event["tokens_predicted"] - count - 1
                    for token in _unsent(event, missed, self.vocabulary, pauses):
                        tokens.append(await self._describe(context, token, generation.alternatives))
                        context.append(token)
                    tokens.append(_token(event, generation.alternatives))
                    context.append(tokens[-1].id)
                    count = event["tokens_predicted"]
                    if 0 < generation.min_tokens <= count:
                        yield Chunk(tokens, cached, "stop")
                        return
                if tokens and not last:
                    yield Chunk(tokens, cached)
        if last is None:
            raise cut_short()
        yield last

    async def next_tokens(self, positions: Sequence[Position], scope: str) -> list[NextTokens]:
        self.check(Generation([], 1, cache_scope=scope))
        return [await self._next_tokens(each.prompt, each.wanted) for each in positions]

    async def rerank(self, query: str, documents: Sequence[str]) -> list[float]:
        reply = await self.link.json("/v1/rerank", {"query": query, "documents": documents})
        return by_index(reply["results"], "relevance_score", len(documents))

    async def _describe(self, prompt: list[int], token: int, alternatives: int | None) -> Token:
        if alternatives is None:
            return Token(token)
        logprobs = (await self._next_tokens(prompt, [token], alternatives)).logprobs
        return Token(token, logprobs[token], best(logprobs, alternatives))

    async def _next_tokens(
        self, prompt: Sequence[int], wanted: Collection[int], alternatives: int = 0
    ) -> NextTokens:
        """It reports the raw values of the likeliest tokens, and of one that a bias forces."""
        logprobs: dict[int, float] = {}
        cached = []
        lengths = iter(_LIST_LENGTHS)
        while missing := [token for token in wanted if token not in logprobs]:
            # It reports nothing, or fails, when it writes a part of a character.
            forcible = [each for each in missing if "\ufffd" not in self.vocabulary.decode([each])]
            is_few = forcible == missing and len(missing) <= _MOST_FORCED
            listed = next(lengths, alternatives if is_few else _WHOLE_LIST)
            if is_few and len(missing) == 1:
                listed = alternatives
            reply = await self._force(prompt, forcible[0] if forcible else 0, listed)
            cached.append(reply["timings"]["cache_n"])
            (entry,) = reply["completion_probabilities"]
            logprobs |= {each["id"]: each["logprob"] for each in (entry, *entry["top_logprobs"])}
            if listed == _WHOLE_LIST or (forcible and forcible[0] not in logprobs):
                break  # Asking again would tell no more.
        return NextTokens(logprobs, cached[0])

    async def _force(self, prompt: Sequence[int], token: int, listed: int) -> Any:
        sampling = Sampling(temperature=0, logit_bias={token: _FORCING_BIAS})
        body = self._body(Generation(prompt, 1, sampling, alternatives=listed))
        reply = await self.link.json("/completion", body)
        require_whole_prompt(len(prompt), reply["tokens_evaluated"])
        return reply

    def _body(self, generation: Generation) -> dict[str, Any]:
        """The list of samplers gives our order, and leaves out any that the server has set."""
        sampling, seed = generation.sampling, seed_of(generation)
        # With a grammar, it refuses an outright ban on any token that it takes for an end.
        bans = [
            (token, -_BAN_BIAS if generation.grammar else False)
            for token in generation.banned_tokens
        ]
        return {
            "model": self.card.model,
            "prompt": generation.prompt,
            "n_predict": generation.max_tokens,
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            "mirostat": 0,
            "dynatemp_range": 0,
            "seed": -1 if seed is None else seed,
            "temperature": 0 if sampling.is_greedy else sampling.temperature,
            "top_k": 1 if sampling.is_greedy and not generation.grammar else sampling.top_k or 0,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": len(generation.prompt) + generation.max_tokens,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "logit_bias": [*sampling.logit_bias.items(), *bans],
            "grammar": to_gbnf(generation.grammar.ebnf) if generation.grammar else "",
            "n_probs": 0 if generation.alternatives is None else max(1, generation.alternatives),
            # It has no scopes. They are kept apart only if no request at all reads its cache.
            "cache_prompt": not self.has_tenants,
            "return_tokens": True,
            "response_fields": _FINAL_FIELDS,
        }


def _token(event: Mapping[str, Any], alternatives: int | None) -> Token:
    (token,) = event["tokens"]
    if alternatives is None:
        return Token(token)
    (entry,) = event["completion_probabilities"]
    top = [(each["id"], each["logprob"]) for each in entry["top_logprobs"]]
    return Token(token, entry["logprob"], top[:alternatives])


def _unsent(
    event: Mapping[str, Any], count: int, vocabulary: Vocabulary, pauses: Collection[str]
) -> list[int]:
    """A token that ends in mid-character gets no event. Its text comes with the next token."""
    if not count:
        return []
    last = vocabulary.spellings[event["tokens"][0]]
    for pause in pauses:  # The text is cut there.
        last = last.partition(pause.encode())[0]
    text = event["content"].encode().removesuffix(last)
    # By end in the text, the ways there: one for each number of tokens.
    ways: list[dict[int, list[int]]] = [{0: []}]
    ids = vocabulary.ids
    for end in range(1, len(text) + 1):
        ways.append(
            {
                number + 1: [*tokens, ids[text[start:end]]]
                for start in range(max(0, end - 64), end)
                if text[start:end] in ids
                for number, tokens in ways[start].items()
            }
        )
    # Bytes that are no UTF-8 arrive as replacement characters, which may take more tokens.
    return ways[-1][min(ways[-1], key=lambda number: abs(number - count))]
