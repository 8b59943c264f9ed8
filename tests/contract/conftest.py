"""One gateway for each backend, all with the same weights.

LLAMA_SERVER names llama.cpp's `llama-server`. LIVE_CHAT_URL and LIVE_RERANK_URL name running
engines, which serve SmolLM2-135M-Instruct and ms-marco-MiniLM-L6-v2.
"""

import os
from contextlib import ExitStack

import pytest

from backends.checkpoint import fetch_tokenizer, load_tokenizer
from tests.support.llama_cpp import convert, llama_server
from tests.support.models import MINILM, SMOLLM
from tests.support.upstreams import MockSglang, MockVllm, gateway

_MOCKS = {"vllm": MockVllm, "sglang": MockSglang}
# The model knows nothing of thoughts, but a budget must hold whatever it writes.
_CHAT = {
    "model": SMOLLM,
    "chat_template": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>\n{% endif %}{% endif %}",
    "readout": "likelihood",
    "max_model_len": 400,
}


@pytest.fixture(scope="package")
def local(loader):
    with gateway(loader, _CHAT, MINILM, dtype="float32", device="cpu") as server:
        server.kind = "local"
        yield server


def _required(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


def _in_front(loader, model, url):
    with gateway(loader, model, upstream=[url]) as server:
        (loaded,) = server.registry.models.values()
        server.kind = loaded.backend.pool.kind
        yield server


def _mock(kind, local, source):
    return _MOCKS[kind](
        load_tokenizer(fetch_tokenizer(source)), local.registry.models[source].backend
    )


@pytest.fixture(scope="package", params=["local", *_MOCKS, "llama.cpp", "live"])
def chat(request, loader, local, tmp_path_factory):
    with ExitStack() as running:
        if request.param == "local":
            yield local
            return
        if request.param == "live":
            url = _required("LIVE_CHAT_URL")
        elif request.param == "llama.cpp":
            program = _required("LLAMA_SERVER")
            model = convert(SMOLLM, tmp_path_factory.mktemp("gguf") / "model.gguf")
            running.callback(model.unlink)
            url = running.enter_context(llama_server(program, model))
        else:
            url = running.enter_context(_mock(request.param, local, SMOLLM)).url
        yield from _in_front(loader, _CHAT, url)


@pytest.fixture(scope="package", params=[*_MOCKS, "live"])
def reranker(request, loader, local):
    if request.param == "live":
        yield from _in_front(loader, MINILM, _required("LIVE_RERANK_URL"))
        return
    with _mock(request.param, local, MINILM) as upstream:
        yield from _in_front(loader, MINILM, f"{upstream.url}/v1/")
