"""The clients that people use, at their default settings, against the real server."""

import asyncio
import json
import subprocess

import openai
import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

from tests.support.models import MINILM, SMOLLM
from tests.support.servers import user

QUESTION = "What is the capital of France?"
ASK = {"model": SMOLLM, "messages": user(QUESTION), "temperature": 0, "max_tokens": 20}


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        yield client


@pytest.fixture
async def langchain(server):
    model = ChatOpenAI(
        base_url=f"{server.url}/v1", api_key="unused", model=SMOLLM, temperature=0, max_tokens=20
    )
    yield model
    await model.root_async_client.close()


def test_sdk_chat_and_a_second_turn(client):
    first = client.chat.completions.create(**ASK)
    assert "Paris" in first.choices[0].message.content
    assert first.choices[0].finish_reason == "stop"

    turns = [*user(QUESTION), first.choices[0].message.model_dump(), *user("And of Italy?")]
    second = client.chat.completions.create(**ASK | {"messages": turns})
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_sdk_stream_helper(client):
    whole = client.chat.completions.create(**ASK, n=2, logprobs=True)
    options = {"n": 2, "logprobs": True, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(**ASK, **options) as stream:
        final = stream.get_final_completion()
    for streamed, choice in zip(final.choices, whole.choices, strict=True):
        assert streamed.message.content == choice.message.content
        assert (streamed.message.role, streamed.finish_reason) == ("assistant", "stop")
        assert "".join(t.token for t in streamed.logprobs.content) == choice.message.content
    assert final.usage.completion_tokens == whole.usage.completion_tokens


async def test_async_sdk_streams_side_by_side(server):
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:

        async def capital(country):
            ask = ASK | {"messages": user(f"What is the capital of {country}?")}
            stream = await client.chat.completions.create(**ask, stream=True)
            return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

        replies = await asyncio.gather(*map(capital, ["Japan", "Spain", "Germany"]))
    for city, reply in zip(["Tokyo", "Madrid", "Berlin"], replies, strict=True):
        assert city in reply


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The SDK deprecates this route.
def test_sdk_completions(client):
    ask = {"model": SMOLLM, "prompt": "The capital of France is", "temperature": 0, "max_tokens": 6}
    text = client.completions.create(**ask).choices[0].text
    assert text.startswith(" Paris")
    assert "".join(c.choices[0].text for c in client.completions.create(**ask, stream=True)) == text


def test_sdk_models_and_errors(client):
    assert [model.id for model in client.models.list()] == [SMOLLM, MINILM]
    assert client.models.retrieve(SMOLLM).max_model_len == 1024
    assert client.models.retrieve(MINILM).max_model_len == 512
    with pytest.raises(openai.NotFoundError, match=f"{SMOLLM}, {MINILM}") as caught:
        client.chat.completions.create(**ASK | {"model": "gpt-4"})
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


async def test_langchain(langchain):
    reply = langchain.invoke([("system", "Be brief."), ("user", QUESTION)])
    assert "Paris" in reply.content
    chunks = [chunk async for chunk in langchain.astream(QUESTION, stream_usage=True)]
    merged, whole = sum(chunks[1:], chunks[0]), await langchain.ainvoke(QUESTION)
    assert merged.content == whole.content
    assert merged.response_metadata["finish_reason"] == "stop"
    assert merged.usage_metadata["total_tokens"] == whole.usage_metadata["total_tokens"]
    assert langchain.invoke(QUESTION, extra_body={"guided_choice": ["zq"]}).content == "zq"
    with pytest.raises(ContextOverflowError):
        langchain.invoke("word " * 2000)


def test_the_printed_curl_line_works(server):
    line = server.banner.splitlines()[-1]
    reply = subprocess.run(line, shell=True, capture_output=True, check=True).stdout
    assert json.loads(reply)["choices"][0]["message"]["content"]


def test_curl_with_no_content_type_and_no_model(server):
    body = json.dumps({"messages": user(QUESTION), "temperature": 0, "stream": True})
    command = ["curl", "-sN", f"{server.url}/v1/chat/completions", "-d", body]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert " Paris" in output
    assert output.endswith("data: [DONE]\n\n")
