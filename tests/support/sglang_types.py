"""Checks what the mock SGLang reads and writes against SGLang's own types.

SGLANG_API_TYPES names the file `sglang/api/v1/api_types.py` of its wheel, which needs only msgspec.
Without the variable nothing is checked.
"""

import importlib.util
import json
import os
import sys
from contextlib import aclosing
from functools import cache

_TYPES = {
    "/generate": ("GenerateRequest", "GenerateResponse"),
    "/v1/detokenize": ("OpenAiDetokenizeRequest", "OpenAiDetokenizeResponse"),
    "/v1/rerank": ("OpenAiRerankRequest", "OpenAiRerankResult"),
    "/v1/models": (None, "OpenAiModelList"),
}


@cache
def api_types():
    if not (path := os.environ.get("SGLANG_API_TYPES")):
        return None
    spec = importlib.util.spec_from_file_location("sglang_api_types", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def check(name, value):
    """Raises if SGLang would refuse the value, or would drop one of its fields as unknown."""
    sent = json.loads(json.dumps(value))
    _require_kept(sent, getattr(api_types(), name).from_json_value(sent).to_json_value(), name)


def _require_kept(sent, kept, where):
    if isinstance(sent, dict):
        for key, each in sent.items():
            if each is not None:
                assert key in kept, f"SGLang has no {where}.{key}"
                _require_kept(each, kept[key], f"{where}.{key}")
    elif isinstance(sent, list):
        for each, same in zip(sent, kept, strict=True):
            _require_kept(each, same, where)


def checked(path, route):
    """The route, with its request and each part of its reply checked."""
    if path not in _TYPES or api_types() is None:
        return route
    request_type, reply_type = _TYPES[path]

    async def whole(coming):
        reply = await coming
        for each in reply if isinstance(reply, list) else [reply]:
            check(reply_type, each)
        return reply

    async def streamed(events):
        async with aclosing(events):
            async for event in events:
                check(reply_type, event)
                yield event

    def call(body):
        if request_type:
            check(request_type, body)
        reply = route(body)
        return (streamed if hasattr(reply, "aclose") else whole)(reply)

    return call
