"""The decision routes on the real server, through the real clients."""

import gzip
import json
import math
from compression import zstd

import pytest
from langchain_core.messages import HumanMessage
from langchain_typesafe import Choice as LangChainChoice
from langchain_typesafe import TypeSafeClassifier
from openai import OpenAI
from typesafe_sdk import Choice, Noul, Score, TypeSafeAPIError, TypeSafeClient

from gateway.decisions.answers import Answer
from tests.support.decisions import QUESTIONS, STATE, shares
from tests.support.models import MINILM, SMOLLM
from tests.support.servers import user

TOPICS = {"weather": None, "refund_request": None, "football": None}
ABOUT = "What is the message about?"


@pytest.fixture
def typesafe(server):
    with TypeSafeClient(base_url=server.url, api_key="unused") as client:
        yield client


def test_the_typesafe_sdk(typesafe):
    # Long enough for the SDK to compress it.
    state = {"message": STATE, "note": " " * 1100}
    questions = {
        "topic": Choice(instructions=ABOUT, criteria=TOPICS),
        "upset": Noul(instructions="Is the customer upset?"),
        "urgency": Score(instructions="How urgent is it?", criteria=["Can wait", {"due": "today"}]),
    }
    reply = typesafe.system_one(state, questions)
    assert reply.raw_http_response.request.headers["content-encoding"] == "zstd"
    assert (reply.model, list(reply.answers)) == (SMOLLM, list(questions))
    assert reply.choices["topic"].choice == "refund_request"
    assert math.fsum(reply.choices["topic"].probabilities.values()) == pytest.approx(1, abs=1e-12)
    assert reply.scores["urgency"].legend == {0: "Can wait", 1: {"due": "today"}}
    assert reply.scores["urgency"].score == reply.scores["urgency"].probabilities[1]
    assert reply.request_id.startswith("req_")
    assert [card.name for card in typesafe.models.list().models] == [SMOLLM, MINILM, "jev-latest"]


def test_the_typesafe_sdk_sees_an_overflow(typesafe):
    with pytest.raises(
        TypeSafeAPIError, match=r"maximum context length.* over .*max_tokens_exceeded"
    ) as refusal:
        typesafe.system_one("word " * 1100, {"q": Noul(instructions="Is it long?")})
    assert refusal.value.status == 413


@pytest.mark.filterwarnings("ignore:The class `TypeSafeClassifier` is in beta")
def test_langchain_typesafe(server):
    classifier = TypeSafeClassifier(base_url=server.url, api_key="unused")
    question = LangChainChoice(instructions=ABOUT, criteria=TOPICS)
    with classifier.client:
        reply = classifier.invoke(
            {"state": [HumanMessage(STATE)], "questions": {"topic": question}}
        )
    assert reply.answers["topic"].choice == "refund_request"


def test_the_openai_sdk_gets_what_system_one_does(server):
    questions = [
        {
            "type": "choice",
            "name": "t",
            "instructions": ABOUT,
            "choices": [{"value": v} for v in TOPICS],
        },
        {"type": "predicate", "instructions": [{"type": "input_text", "text": "Is it rude?"}]},
        {
            "type": "score",
            "instructions": "How urgent?",
            "levels": [{"label": "Low"}, {"label": "High"}],
        },
        {
            "type": "choice",
            "instructions": "Is it?",
            "choices": [{"value": "true"}, {"value": True}],
        },
    ]
    with OpenAI(
        base_url=f"{server.url}/v1", api_key="unused", _strict_response_validation=True
    ) as client:
        reply = client.decisions.create(model=SMOLLM, input=user(STATE), questions=questions)
        again = client.decisions.create(model=SMOLLM, input=STATE, questions=questions)
        apart = client.decisions.create(
            model=SMOLLM, input=STATE, questions=questions, prompt_cache_key="k"
        )
    topic, rude, urgency, typed = reply.answers
    assert (topic.name, topic.choice, rude.name) == ("t", "refund_request", None)
    assert [each.value for each in typed.probabilities] == ["true", True]
    assert [(each.value, each.label) for each in urgency.probabilities] == [(0, "Low"), (1, "High")]
    cached = [each.usage.input_tokens_details.cached_tokens for each in (again, apart)]
    assert cached[0] > 30
    assert cached[1] == 0
    same = {
        "t": {"type": "choice", "instructions": ABOUT, "criteria": TOPICS},
        "r": {"type": "noul", "instructions": "Is it rude?"},
        "u": {"type": "score", "instructions": "How urgent?", "criteria": ["Low", "High"]},
    }
    answers = server.ok("systemone", state=STATE, questions=same)["answers"]
    expected = answers["t"]["confidence"], answers["r"]["noul"], answers["u"]["score"]
    assert (topic.confidence, rude.probability, urgency.score) == pytest.approx(expected, abs=1e-4)


def test_tool_calls_are_part_of_the_state(server):
    def topic(output, call_id="1"):
        items = [
            {"role": "user", "content": "Look it up."},
            {"type": "function_call", "call_id": "1", "name": "search", "arguments": "{}"},
            {"type": "function_call_output", "call_id": call_id, "output": output},
        ]
        question = {
            "type": "choice",
            "instructions": ABOUT,
            "choices": [{"value": v} for v in TOPICS],
        }
        return server.post("decisions", input=items, questions=[question]).json()

    assert topic("Rain and strong winds, 12 degrees.")["answers"][0]["choice"] == "weather"
    assert (
        topic("The striker scored a goal in the cup final.")["answers"][0]["choice"] == "football"
    )
    assert topic("", call_id="2")["error"]["param"] == "input[2].call_id"


@pytest.mark.parametrize(
    ("fields", "model", "readout"),
    [
        ({}, SMOLLM, "likelihood"),
        ({"readout": "reranker"}, MINILM, "reranker"),
        ({"model": MINILM}, MINILM, "reranker"),
    ],
)
def test_opaque_names_are_read_by_their_descriptions(server, fields, model, readout):
    criteria = {"a": "a weather forecast", "b": "a refund request", "c": "a football match"}
    questions = QUESTIONS | {"q": {"type": "choice", "instructions": ABOUT, "criteria": criteria}}
    reply = server.ok("systemone", state=STATE, questions=questions, **fields)
    assert (reply["model"], reply["readout"], reply["answers"]["q"]["choice"]) == (
        model,
        readout,
        "b",
    )


def test_options_that_all_stand_in_the_state_are_told_apart_by_the_question(server):
    asked = {"city": "Where does Maria live?", "job": "What is Maria's job?"}
    options = dict.fromkeys(["Lisbon", "architect", "violin"])
    questions = {
        key: {"type": "choice", "instructions": text, "criteria": options}
        for key, text in asked.items()
    }
    state = "Maria lives in Lisbon, works as an architect and plays the violin."
    answers = server.ok("systemone", state=state, questions=questions)["answers"]
    assert [each["choice"] for each in answers.values()] == ["Lisbon", "architect"]


def test_255_options_and_one(server):
    many = {
        "type": "choice",
        "instructions": ABOUT,
        "criteria": dict.fromkeys(map(str, range(255))),
    }
    one = {"type": "choice", "criteria": {"only": None}}
    answers = server.ok("systemone", state=STATE, questions={"many": many, "one": one})["answers"]
    assert math.fsum(shares(answers).values()) == pytest.approx(2, abs=1e-9)
    assert answers["one"] == {
        "type": "choice",
        "choice": "only",
        "confidence": 1,
        "probabilities": {"only": 1},
    }


def asking(**question):
    return {"questions": {"q": question}}


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        (
            asking(type="choice", criteria=dict.fromkeys(map(str, range(300)))),
            413,
            "45 over the limit of 255",
        ),
        (
            {"questions": dict.fromkeys(map(str, range(401)), QUESTIONS["refund"])},
            413,
            "1 over the limit of 400",
        ),
        (asking(type="noul", instructions="x" * (2**20 + 5)), 413, "5 over"),
        (asking(type="choice", criteria={"word " * 1100: None}), 413, "`questions.q` need"),
        ({"state": "x" * 10**6}, 413, "max_tokens_exceeded"),
        ({"state": "word " * 600, "model": MINILM}, 413, "needed for state"),
        ({"questions": {}}, 400, "`questions`"),
        ({"state": 7}, 400, "`state`"),
        (asking(type="box"), 400, "`questions.q.type`"),
        (asking(type="noul"), 400, "`questions.q.instructions`"),
        (asking(type="noul", criteria={"yes": "a"}), 400, "`true` and `false`"),
        (asking(type="choice", criteria=["a", "b"]), 400, "an object"),
        (asking(type="score", criteria={"a": "b"}), 400, "a list"),
        ({"temperature": 2}, 400, "unknown field"),
        ({"readout": "head"}, 400, "likelihood, letters"),
        ({"model": MINILM, "reasoning_budget": 9}, 400, "can't think"),
        ({"images": ["data:image/png;base64,AAAA"]}, 400, "takes only text"),
        ({"model": "gpt-6-luna"}, 404, SMOLLM),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(server, fields, status, cause):
    response = server.post("systemone", **{"state": STATE, "questions": QUESTIONS} | fields)
    assert (response.status_code, cause in response.text) == (status, True), response.text


@pytest.mark.parametrize(
    ("question", "param"),
    [
        ({"type": "choice"}, "choices"),
        ({"type": "choice", "choices": [{"value": "a"}, {"value": "a"}]}, "choices"),
        ({"type": "choice", "choices": [{"value": 1}]}, "choices[0].value"),
        ({"type": "predicate", "levels": [{"label": "a"}]}, "levels"),
    ],
)
def test_openai_refusals(server, question, param):
    response = server.post("decisions", input="", questions=[{"instructions": "Well?"} | question])
    assert (response.status_code, response.json()["error"]["param"]) == (
        400,
        f"questions[0].{param}",
    )


@pytest.mark.parametrize("model", [SMOLLM, MINILM])
@pytest.mark.parametrize(
    "question", [{"type": "predicate"}, {"type": "choice", "choices": [{"value": "a"}]}]
)
def test_openai_errors_call_the_state_input(server, model, question):
    questions = [{"instructions": "Well?"} | question]
    response = server.post("decisions", model=model, input="word " * 300_000, questions=questions)
    assert (response.status_code, "state" in response.text) == (413, False), response.text
    assert "input" in response.text


@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)]
)
def test_compressed_bodies_are_bounded(server, encoding, compress):
    def status(content):
        return server.http.post(
            "/v1/systemone", content=content, headers={"Content-Encoding": encoding}
        ).status_code

    body = json.dumps({"state": STATE, "questions": QUESTIONS}).encode()
    bodies = compress(body), body, compress(body)[:-20], compress(body + b" " * 2**24)
    assert list(map(status, bodies)) == [200, 400, 400, 413]


@pytest.mark.parametrize(
    ("assets", "files", "cause"),
    [
        ({"x": {"part": "lost"}}, [], "is missing"),
        ({}, [("stray", b"1")], "No asset claims"),
        ({"x": {"part": "p"}}, [("p", b"1"), ("p", b"2")], "Two parts are named `p`"),
        ({}, [("request", b"{}")], "Two parts are named `request`"),
    ],
)
def test_multipart_refusals(server, assets, files, cause):
    body = json.dumps({"state": "x", "questions": QUESTIONS, "assets": assets})
    response = server.http.post("/v1/systemone", files=[("request", (None, body)), *files])
    assert (response.status_code, cause in response.text) == (400, True)


def test_confidence():
    assert Answer([0.8, 0.1, 0.1], 0).choice_confidence == pytest.approx(0.7)
    assert Answer([0.1, 0.1, 0.8], 2).score_confidence == pytest.approx(0.55)
    assert Answer([0.5, 0, 0.5], 0).score_confidence == 0
