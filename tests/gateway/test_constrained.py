"""Constraints, tools and budgets on the real server, with real weights."""

import datetime
import enum
import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from backends.base import Grammar
from tests.support.models import SMOLLM
from tests.support.scripted import language_model
from tests.support.servers import contents, launched, serving, user

FLAG = {"type": "object", "properties": {"zq": {"type": "boolean"}}, "required": ["zq"]}
GBNF = 'root ::= "zq" digit # A comment\ndigit ::= [0-9]'
Short = Annotated[str, pydantic.Field(max_length=20)]


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        yield client


@pytest.mark.parametrize(
    ("pattern", "spellings"),
    [
        ("zq", [{"structured_outputs": {"choice": ["zq"]}, "guided_choice": ["zq"]}]),
        (r"zq\d", [{name: r"zq\d"} for name in ("guided_regex", "regex")]),
        (r"zq\d", [{name: GBNF} for name in ("guided_grammar", "grammar", "ebnf")]),
        (
            r"zq\d",
            [{"structured_outputs": each} for each in ({"regex": r"zq\d"}, {"grammar": GBNF})],
        ),
        (
            r'\{"zq": (true|false)\}',
            [
                {"guided_json": FLAG},
                {"guided_json": json.dumps(FLAG)},
                {"json_schema": FLAG},
                {"structured_outputs": {"json": FLAG}},
                {"response_format": {"type": "json_object", "schema": FLAG}},
                {"response_format": {"type": "json_schema", "json_schema": {"schema": FLAG}}},
            ],
        ),
    ],
)
def test_every_spelling_is_enforced(server, pattern, spellings):
    for fields in spellings:
        assert re.fullmatch(pattern, server.say("Write a poem", **fields))
        streamed = contents(server.events(messages=user("Write a poem"), **fields))
        assert re.fullmatch(pattern, "".join(streamed))
        assert re.fullmatch(
            pattern, server.ok("completions", prompt="a", **fields)["choices"][0]["text"]
        )


@pytest.mark.parametrize(
    "fields",
    [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
)
def test_any_json_object(server, fields):
    text = server.say('Give the name "Ann" as JSON.', temperature=0, max_tokens=150, **fields)
    assert isinstance(json.loads(text), dict)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    weight: float = pydantic.Field(gt=0, multiple_of=0.5)


class Owner(pydantic.BaseModel):
    name: Short
    born: datetime.date
    seen: datetime.datetime
    id: uuid.UUID
    site: Annotated[
        str, pydantic.WithJsonSchema({"type": "string", "format": "uri", "maxLength": 60})
    ]
    code: str = pydantic.Field(pattern=r"^[A-Z]{2}-\d{3}$")
    colour: Colour = pydantic.Field(description="A reference with a sibling")
    colours: set[Colour]
    place: tuple[float, float]
    nickname: Short | None = None
    pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]] = pydantic.Field(
        max_length=2
    )


def test_a_string_ends_where_the_model_wants_to_go_on_to_another_key(server):
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    prompt = 'Repeat this JSON exactly: {"name": "Ann Lee", "age": 34, "city": "Oslo"}'
    reply = server.ok(
        "chat/completions", messages=user(prompt), guided_json=schema, temperature=0, logprobs=True
    )
    (choice,) = reply["choices"]
    assert json.loads(choice["message"]["content"]) == {"name": "Ann Lee"}
    closing = choice["logprobs"]["content"][-2]
    assert (closing["token"], closing["logprob"] < -2) == ('"', True), "it stays the raw one"


def test_a_constraint_that_would_be_lost_unseen_is_refused(server):
    response = server.post(
        "chat/completions", messages=user("Hi"), guided_json={"name": "p", "schema": FLAG}
    )
    assert (response.status_code, "is a wrapper" in response.text) == (400, True)
    body = (
        json.dumps({"messages": user("Hi"), "guided_regex": "zq"})[:-1] + ', "guided_regex": null}'
    )
    headers = {"Content-Type": "application/json"}
    response = server.http.post("/v1/chat/completions", content=body, headers=headers)
    assert response.status_code == 400
    assert 'duplicate key "guided_regex"' in response.json()["error"]["message"]


def test_the_sdks_parse(client):
    ask = {"model": SMOLLM, "messages": user("Ann owns a cat. Describe her as JSON."), "seed": 0}
    choices = client.chat.completions.parse(**ask, response_format=Owner, n=3).choices
    assert [type(choice.message.parsed) for choice in choices] == [Owner] * 3


def test_langchains_structured_output_and_tools(server):
    @tool
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b

    model = ChatOpenAI(base_url=f"{server.url}/v1", api_key="unused", model=SMOLLM, temperature=0)
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Cat, method=method).invoke("A cat."), Cat)

    question = HumanMessage("Add 2 and 3")
    called = model.bind_tools([add], tool_choice="add").invoke([question])
    assert [(call["name"], call["args"]) for call in called.tool_calls] == [
        ("add", {"a": 2, "b": 3})
    ]
    turns = [question, called, add.invoke(called.tool_calls[0])]
    assert model.bind_tools([add], tool_choice="none").invoke(turns, max_tokens=20).content


def test_a_forced_tool_is_the_only_one_called(client):
    class add(pydantic.BaseModel):  # noqa: N801
        a: int
        b: int

    class greet(pydantic.BaseModel):  # noqa: N801
        name: Short

    reply = client.chat.completions.parse(
        model=SMOLLM,
        messages=user("Add 2 and 3"),
        tools=[openai.pydantic_function_tool(each) for each in (add, greet)],
        tool_choice={"type": "function", "function": {"name": "greet"}},
    )
    calls = reply.choices[0].message.tool_calls
    assert [type(call.function.parsed_arguments) for call in calls] == [greet]


def test_bad_grammars_cost_a_running_stream_nothing(server):
    story = {"messages": user("Write a story."), "seed": 1, "max_tokens": 60, "ignore_eos": True}
    explosive = {
        "allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]
    }
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(server.events, **story)
        refusals = [
            pool.submit(server.post, "completions", prompt="a", guided_json=schema)
            for schema in ({"enum": []}, explosive)
        ]
        assert re.fullmatch(r"\d", server.say(guided_regex=r"\d"))
    assert [each.result().status_code for each in refusals] == [400, 400]
    assert "more than 5 s" in refusals[1].result().text
    assert "".join(contents(stream.result())) == server.say(**story)


def test_a_reply_that_breaks_its_schema_is_never_a_success(tokenizer, loader):
    model = language_model(tokenizer, sandbox=loader.sandbox)
    model.backend.script = [*tokenizer.encode('"2023-02-31"'), tokenizer.eos_token_id]
    body = {"messages": user("a"), "guided_json": {"format": "date"}}
    with serving({"ignores grammars": model}) as server:
        whole, events = server.post("chat/completions", **body), server.events(**body)
    assert isinstance(model.backend.generations[0].grammar, Grammar)
    assert (whole.status_code, whole.json()) == (500, events[-1])
    assert "breaks its schema" in events[-1]["error"]["message"]
    assert not any(choice["finish_reason"] for e in events[:-1] for choice in e["choices"])


def test_for_a_model_that_does_not_think_any_budget_is_met(server):
    plain = server.chat(temperature=0, max_tokens=8)["choices"]
    assert server.chat(temperature=0, max_tokens=8, reasoning_budget=2)["choices"] == plain


def test_budgets_on_real_weights(tokenizer):
    template = tokenizer.chat_template.replace("assistant\n'", "assistant\n<think>\n'")
    ask = {"messages": user("Write a long story about a cat."), "temperature": 0}
    ask |= {"guided_choice": ["Yes", "No"]}
    with launched(SMOLLM, "--chat-template", template, "--dtype", "float32") as server:

        def reply(budget):
            return server.chat(**ask, reasoning_budget=budget, choice_logprobs=budget == 10)

        with ThreadPoolExecutor() as pool:
            replies = dict(zip((0, 1, 10, 32), pool.map(reply, (0, 1, 10, 32)), strict=True))
        deltas = [e["choices"][0]["delta"] for e in server.events(**ask, reasoning_budget=32)]

    longest = replies[32]["choices"][0]["message"]["reasoning"]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == longest
    assert len(replies[10]["choices"][0]["choice_logprobs"]) == 2
    for (budget, each), most in zip(replies.items(), (0, 2, 11, 36), strict=True):
        message = each["choices"][0]["message"]
        assert budget <= each["usage"]["completion_tokens_details"]["reasoning_tokens"] <= most
        assert longest.startswith(message.get("reasoning", ""))
        assert message["content"] in ("Yes", "No")
