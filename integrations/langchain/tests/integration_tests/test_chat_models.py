"""Thoughts and probabilities reach the caller, however LangChain is asked for the reply."""

import openai
import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_logitgate import ChatLogitgate
from pydantic import BaseModel

QUESTION = "What is the capital of France?"
SCORED = {"guided_choice": ["Paris", "Rome"], "choice_logprobs": True}

# The last is langchain-openai's, and ChatOpenAI gives it too.
pytestmark = pytest.mark.filterwarnings(
    "ignore::langchain_core._api.LangChainBetaWarning", "ignore:Pydantic serializer warnings"
)


class Verdict(BaseModel):
    """Says whether it is true."""

    is_true: bool


@pytest.fixture(params=["v0", "v1"])
def model(request, thinker):
    return ChatLogitgate(reasoning_budget=6, temperature=0, output_version=request.param, **thinker)


async def every_way(model, **fields):
    streams = [
        list(model.stream(QUESTION, **fields)),
        [chunk async for chunk in model.astream(QUESTION, **fields)],
    ]
    return [
        model.invoke(QUESTION, **fields),
        await model.ainvoke(QUESTION, **fields),
        *(first + rest for first, *rest in streams),
        model.stream_events(QUESTION, version="v3", **fields).output,
    ]


def blocks(message):
    keys = ("type", "reasoning", "text", "name", "args")
    return [{key: block[key] for key in keys if key in block} for block in message.content_blocks]


def probabilities(message):
    scores = message.response_metadata["choice_logprobs"]
    return {option["choice"]: option["probability"] for option in scores}


async def test_a_thought_and_then_a_scored_choice(model):
    whole, *others = await every_way(model, **SCORED)
    assert [block["type"] for block in blocks(whole)] == ["reasoning", "text"]
    assert 1 <= whole.usage_metadata["output_token_details"]["reasoning"] <= 7
    scores = probabilities(whole)
    assert sum(scores.values()) == pytest.approx(1)
    assert whole.text == max(scores, key=scores.get)
    for reply in others:
        assert blocks(reply) == blocks(whole)
        assert probabilities(reply) == pytest.approx(scores, abs=1e-3)
        assert reply.usage_metadata["total_tokens"] == whole.usage_metadata["total_tokens"]


@pytest.mark.parametrize(
    ("bind", "last"),
    [
        (lambda model: model.bind_tools([Verdict], tool_choice="Verdict"), "tool_call"),
        (lambda model: model.bind(response_format=Verdict), "text"),
    ],
    ids=["call", "json"],
)
async def test_a_thought_and_then_a_structure(model, bind, last):
    whole, *others = await every_way(bind(model))
    assert [block["type"] for block in blocks(whole)] == ["reasoning", last]
    for reply in others:
        assert blocks(reply) == blocks(whole)


@pytest.mark.parametrize("budget", [0, 4])
def test_structured_output_takes_a_budget(model, budget):
    structured = model.with_structured_output(Verdict, include_raw=True, reasoning_budget=budget)
    reply = structured.invoke("Is Paris in France?")
    assert isinstance(reply["parsed"], Verdict)
    assert (blocks(reply["raw"])[0]["type"] == "reasoning") == bool(budget)


def test_a_thought_goes_back_in_a_later_turn(model):
    def prompt_tokens(earlier):
        result = ToolMessage("Noted.", tool_call_id=earlier.tool_calls[0]["id"])
        reply = model.invoke([HumanMessage(QUESTION), earlier, result], guided_choice=["Yes"])
        return reply.usage_metadata["input_tokens"]

    call = model.bind_tools([Verdict], tool_choice="Verdict").invoke(QUESTION)
    assert prompt_tokens(call) > prompt_tokens(AIMessage("", tool_calls=call.tool_calls))


def test_each_of_several_replies_has_probabilities(server):
    [replies] = ChatLogitgate(n=2, **SCORED, **server).generate([[HumanMessage("Hi")]]).generations
    assert [list(probabilities(each.message)) for each in replies] == [["Paris", "Rome"]] * 2


def test_refusals_have_the_servers_message(server, thinker):
    model = ChatLogitgate(**server)
    with pytest.raises(openai.BadRequestError, match="needs `guided_choice`"):
        model.invoke(QUESTION, choice_logprobs=True)
    with pytest.raises(ContextOverflowError):
        model.invoke("word " * 2000)
    with pytest.raises(openai.AuthenticationError):
        ChatLogitgate(**thinker | {"api_key": None}).invoke(QUESTION)
