"""Every class, sync and async, goes to the same place with the same credentials."""

import asyncio
import subprocess
import sys
from functools import partial

import openai
import pytest
from langchain_core.documents import Document
from langchain_core.utils._gateway import langsmith_gateway
from langchain_logitgate import ChatLogitgate, LogitgateDecider, LogitgateRerank
from pydantic import ValidationError

CLASSES = {
    "chat/completions": ChatLogitgate,
    "rerank": LogitgateRerank,
    "systemone": partial(LogitgateDecider, choices=["a", "b"]),
}
each_route = pytest.mark.parametrize("route", CLASSES)


async def requests_of(client, recorder):
    if isinstance(client, LogitgateRerank):
        calls, arguments = (client.compress_documents, client.acompress_documents), [[Document("")]]
    else:
        calls, arguments = (client.invoke, client.ainvoke), []
    with pytest.raises(openai.BadRequestError):
        calls[0](*arguments, "Hello")
    with pytest.raises(openai.BadRequestError):
        await calls[1](*arguments, "Hello")
    assert len(recorder.requests) == 2
    return recorder.requests


@each_route
@pytest.mark.parametrize(
    ("suffix", "root"),
    [("", "/v1"), ("/", "/v1"), ("/v1", "/v1"), ("/v1/", "/v1"), ("/proxy", "/proxy/v1")],
)
async def test_the_base_url_may_lack_v1(recorder, route, suffix, root):
    for request in await requests_of(CLASSES[route](base_url=recorder.url + suffix), recorder):
        assert request.path == f"{root}/{route}"


@each_route
@pytest.mark.parametrize("url", ["localhost:8000", "ftp://localhost", "http://localhost?a=1"])
def test_a_malformed_url_is_refused(route, url):
    with pytest.raises(ValidationError, match="must look like http://"):
        CLASSES[route](base_url=url)


@each_route
async def test_nothing_meant_for_openai_is_used(recorder, route, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "ORGANIZATION", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE", "OPENAI_PROXY", "LANGSMITH_GATEWAY"):
        monkeypatch.setenv(name, f"{recorder.url}/elsewhere")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: private\nX-Team: private")
    monkeypatch.setenv("LOGITGATE_BASE_URL", recorder.url)
    gateway = {"base_url": f"{recorder.url}/elsewhere", "headers": {"X-Gateway": "private"}}
    with langsmith_gateway(api_key="private", **gateway):
        requests = await requests_of(CLASSES[route](default_headers={"X-Own": "kept"}), recorder)
    for request in requests:
        assert request.path == f"/v1/{route}"
        assert "private" not in str(request.headers)
        assert request.headers["X-Own"] == "kept"


@each_route
@pytest.mark.parametrize(("given", "sent"), [(None, "k-one"), ("k-own,too", "k-own,too")])
async def test_the_key_is_the_given_one_or_the_first_listed(
    recorder, route, monkeypatch, given, sent
):
    monkeypatch.setenv("LOGITGATE_API_KEY", " k-one , k-two")
    client = CLASSES[route](base_url=recorder.url, api_key=given)
    assert sent not in repr(client)
    for request in await requests_of(client, recorder):
        assert request.headers["Authorization"] == f"Bearer {sent}"


@pytest.mark.parametrize("route", ["rerank", "systemone"])
def test_a_misspelt_argument_is_refused(route):
    with pytest.raises(ValidationError, match="modle"):
        CLASSES[route](modle="small")


def test_an_async_client_is_reused_only_in_its_own_event_loop():
    rerank = LogitgateRerank()

    async def two_clients():
        return rerank.async_client, rerank.async_client

    (first, again), (later, _) = asyncio.run(two_clients()), asyncio.run(two_clients())
    assert first is again
    assert first is not later


def test_the_package_imports_nothing_of_the_server():
    code = "import sys, langchain_logitgate; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "langchain_openai" in modules
    assert not {"torch", "gateway", "backends", "schemas"} & set(modules)
