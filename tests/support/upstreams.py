"""Stand-ins for upstream servers, on real sockets. Wire formats follow the engines' source."""

import asyncio
import json
import threading
from contextlib import aclosing, contextmanager

from aiohttp import web

from backends.base import Branch, Generation, Grammar, Pair, Sampling
from gateway.loading.models import load_models
from schemas.config import ServerOptions, Settings
from tests.support.servers import serving
from tests.support.sglang_types import checked

CONTEXT_LENGTH = 512


class Upstream:
    """Serves `routes`, and keeps each body that is posted. It can be killed and started again."""

    owner = "someone"
    name = "their-name"

    def __init__(self):
        self.bodies, self.headers = [], []
        self.port = 0
        self.intercept = None
        """An async function of a POST and its body, whose response stands in unless it is None."""
        self.is_frozen = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._runner = None

    def __enter__(self):
        self._thread.start()
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()

    def kill(self):
        """Its connections break, as when a process dies."""
        asyncio.run_coroutine_threadsafe(self._kill(), self._loop).result()

    async def _start(self):
        server = web.Server(self._handle, handler_cancellation=True)
        self._runner = web.ServerRunner(server)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]

    async def _kill(self):
        if runner := self._runner:
            self._runner = None
            for site in runner.sites:
                await site.stop()
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    async def _handle(self, request):
        self.headers.append(request.headers)
        if self.is_frozen:
            await asyncio.Event().wait()
        body = await request.json() if request.method == "POST" else None
        if body is not None and "detokenize" not in request.path:
            self.bodies.append(body)
            if self.intercept and (response := await self.intercept(request, body)) is not None:
                return response
        if (route := self.routes().get(request.path)) is None:
            return web.json_response({"detail": "Not Found"}, status=404)
        reply = route(body)
        return await (sse(request, reply) if hasattr(reply, "aclose") else _json(reply))

    def routes(self):
        return {"/v1/models": self._models, "/health": _nothing}

    async def _models(self, _):
        return {
            "data": [{"id": self.name, "owned_by": self.owner, "max_model_len": CONTEXT_LENGTH}]
        }


async def _nothing(_):
    return {}


async def _json(coming):
    return web.json_response(await coming)


async def sse(request, events):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    async with aclosing(events):
        async for event in events:
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
    await response.write(b"data: [DONE]\n\n")
    return response


class _Engine(Upstream):
    """Its tokens come from one of our own backends."""

    def __init__(self, tokenizer, backend):
        super().__init__()
        self.tokenizer, self.backend = tokenizer, backend

    async def _stream(self, prompt, fields, **rules):
        sampling = Sampling(
            seed=fields.get("seed") or fields.get("sampling_seed") or 0,
            top_k=fields["top_k"] if fields["top_k"] > 0 else None,
            logit_bias={int(token): bias for token, bias in (fields["logit_bias"] or {}).items()},
            **{name: fields[name] for name in fields if name.endswith(("_p", "_penalty"))},
            temperature=fields["temperature"],
        )
        return await self.backend.generate(Generation(prompt, sampling=sampling, **rules))

    async def _next_logprobs(self, prompt, tokens, scope):
        branch = Branch(prompt, [[token] for token in tokens])
        (scores,) = await self.backend.score([branch], scope or "")
        logprobs = {token: each for token, (each,) in zip(tokens, scores.logprobs, strict=True)}
        return logprobs, scores.cached_tokens

    async def _margins(self, body):
        encoded = (self.tokenizer(body["query"], text) for text in body["documents"])
        pairs = [Pair(each["input_ids"], each["token_type_ids"]) for each in encoded]
        assert max(len(pair.ids) for pair in pairs) <= self.backend.context_length
        return sorted(enumerate(await self.backend.run(pairs)), key=lambda pair: -pair[1])


class MockVllm(_Engine):
    owner = "vllm"

    def routes(self):
        return super().routes() | {
            "/detokenize": self._detokenize,
            "/v1/completions": lambda body: (self._write if "stream" in body else self._score)(
                body
            ),
            "/v2/rerank": self._rerank,
        }

    async def _detokenize(self, body):
        return {"prompt": self.tokenizer.decode(body["tokens"])}

    async def _write(self, body):
        outputs = body["structured_outputs"]
        stream = await self._stream(
            body["prompt"],
            body,
            max_tokens=body["max_tokens"],
            min_tokens=body["min_tokens"],
            stop_tokens=frozenset(body["stop_token_ids"]),
            grammar=outputs and Grammar(outputs["grammar"]),
            alternatives=body["logprobs"],
            cache_scope=body["cache_salt"] or "",
        )
        async with aclosing(stream):
            async for chunk in stream:
                tops = [_named({t.id: t.logprob} | dict(t.alternatives)) for t in chunk.tokens]
                choice = {
                    "token_ids": [token.id for token in chunk.tokens],
                    "logprobs": None if body["logprobs"] is None else {"top_logprobs": tops},
                    "finish_reason": chunk.finish_reason,
                }
                yield {"choices": [choice]}
        details = {"cached_tokens": chunk.cached_tokens}
        usage = {"prompt_tokens": len(body["prompt"]), "prompt_tokens_details": details}
        yield {"choices": [], "usage": usage}

    async def _score(self, body):
        tokens, prompts, choices = body["logprob_token_ids"], body["prompt"], []
        assert len(tokens) <= 128
        for at, prompt in enumerate(prompts):
            top, cached = await self._next_logprobs(prompt, tokens, body["cache_salt"])
            choices.append({"index": at, "logprobs": {"top_logprobs": [_named(top)]}})
        details = {"cached_tokens": cached}
        usage = {"prompt_tokens": sum(map(len, prompts)), "prompt_tokens_details": details}
        return {"choices": choices, "usage": usage}

    async def _rerank(self, body):
        assert body["use_activation"] is False
        ranked = await self._margins(body)
        return {"results": [{"index": at, "relevance_score": margin} for at, margin in ranked]}


def _named(logprobs):
    return {f"token_id:{token}": logprob for token, logprob in logprobs.items()}


class MockSglang(_Engine):
    owner = "sglang"
    is_incremental = False
    pool_tokens = 4096
    """The size of its KV pool."""

    def routes(self):
        routes = super().routes() | {
            "/ready": _nothing,
            "/server_info": self._server_info,
            "/v1/detokenize": self._detokenize,
            "/generate": self._generate,
            "/v1/rerank": self._rerank,
        }
        return {path: checked(path, route) for path, route in routes.items()}

    @property
    def _longest_request(self):
        return min(CONTEXT_LENGTH, self.pool_tokens)

    async def _server_info(self, _):
        longest_prompt = self._longest_request - 6
        return {"max_total_num_tokens": self.pool_tokens, "max_req_input_len": longest_prompt}

    def _generate(self, body):
        prompts = [body["input_ids"]] if "stream" in body else body["input_ids"]
        length, more = max(map(len, prompts)), body["sampling_params"]["max_new_tokens"]
        if length > self._longest_request - 6 or length + more > self._longest_request:
            message = f"This model's maximum context length is {self._longest_request} tokens"
            raise web.HTTPBadRequest(text=json.dumps({"error": {"message": message}}))
        return (self._write if "stream" in body else self._score)(body)

    async def _detokenize(self, body):
        skips = body.get("skip_special_tokens", True)
        return {"text": self.tokenizer.decode(body["tokens"], skip_special_tokens=skips)}

    async def _write(self, body):
        fields = body["sampling_params"]
        stops = {self.tokenizer.eos_token_id, *fields["stop_token_ids"]}
        stream = await self._stream(
            body["input_ids"],
            fields,
            max_tokens=fields["max_new_tokens"],
            min_tokens=fields["min_new_tokens"],
            stop_tokens=frozenset(() if fields["ignore_eos"] else stops),
            grammar=fields["ebnf"] and Grammar(fields["ebnf"]),
            alternatives=body["top_logprobs_num"] if body["return_logprob"] else None,
            cache_scope=body["cache_salt"] or "",
        )
        written = []
        async with aclosing(stream):
            async for chunk in stream:
                written += chunk.tokens
                shown = chunk.tokens if self.is_incremental else written
                info = {
                    "finish_reason": chunk.finish_reason and {"type": chunk.finish_reason},
                    "prompt_tokens": len(body["input_ids"]),
                    "completion_tokens": len(written),
                    "cached_tokens": chunk.cached_tokens,
                }
                if body["return_logprob"]:
                    info["output_token_logprobs"] = [[t.logprob, t.id, None] for t in shown]
                if body["top_logprobs_num"]:
                    info["output_top_logprobs"] = [_triples(t.alternatives) for t in shown]
                yield {"output_ids": [token.id for token in shown], "meta_info": info}

    async def _score(self, body):
        assert body["return_logprob"]
        replies = []
        for prompt, tokens in zip(body["input_ids"], body["token_ids_logprob"], strict=True):
            top, cached = await self._next_logprobs(prompt, tokens, body["cache_salt"])
            info = {"finish_reason": {"type": "length"}, "prompt_tokens": len(prompt)}
            scores = {"cached_tokens": cached, "output_token_ids_logprobs": [_triples(top.items())]}
            replies.append({"meta_info": info | scores})
        return replies

    async def _rerank(self, body):
        return [{"index": at, "score": margin} for at, margin in await self._margins(body)]


def _triples(pairs):
    return [[logprob, token, None] for token, logprob in pairs]


@contextmanager
def gateway(loader, *models, **settings):
    registry = load_models(Settings.model_validate({"models": list(models), **settings}), loader)
    options = {name: settings[name] for name in settings.keys() & ServerOptions.model_fields}
    with serving(registry, **options) as server:
        yield server
