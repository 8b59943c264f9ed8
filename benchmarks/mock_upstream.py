"""An upstream that costs next to nothing. It speaks vLLM's token API and OpenAI's chat."""

import asyncio
import json
import sys

from aiohttp import web
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOW_TOKENS = 20
"""A request for this many tokens gets one a second."""

_MESSAGE = {"role": "assistant", "content": "Hello"}
_USAGE = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
_HEADER = {"id": "mock", "created": 0, "model": MODEL}


async def _stream(request: web.Request, piece: dict, count: int, usage: dict) -> web.StreamResponse:
    def event(choices: list, **fields: object) -> bytes:
        return f"data: {json.dumps({**_HEADER, 'choices': choices, **fields})}\n\n".encode()

    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for _ in range(count - 1):
        await response.write(event([{"index": 0, **piece}]))
        await asyncio.sleep(1)
    last = event([{"index": 0, **piece, "finish_reason": "length"}])
    await response.write_eof(last + event([], usage=usage) + b"data: [DONE]\n\n")
    return response


def create_app() -> web.Application:
    tokenizer = Tokenizer.from_pretrained(MODEL)
    hello = tokenizer.encode(_MESSAGE["content"]).ids

    async def models(_: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": MODEL, "owned_by": "vllm"}]})

    async def detokenize(request: web.Request) -> web.Response:
        tokens = (await request.json())["tokens"]
        return web.json_response({"prompt": tokenizer.decode(tokens, skip_special_tokens=False)})

    async def complete(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        usage = {"prompt_tokens": len(body["prompt"])}
        return await _stream(request, {"token_ids": hello}, body["max_tokens"], usage)

    async def chat(request: web.Request) -> web.StreamResponse:
        if (body := await request.json()).get("stream"):
            return await _stream(request, {"delta": _MESSAGE}, body["max_tokens"], _USAGE)
        choice = {"index": 0, "message": _MESSAGE, "finish_reason": "length"}
        return web.json_response({**_HEADER, "choices": [choice], "usage": _USAGE})

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.get("/health", models)])
    app.add_routes([web.post("/detokenize", detokenize), web.post("/v1/completions", complete)])
    app.add_routes([web.post("/v1/chat/completions", chat)])
    return app


if __name__ == "__main__":
    web.run_app(create_app(), host="127.0.0.1", port=int(sys.argv[1]), backlog=4096, print=None)
