"""In front of a server that takes only OpenAI's own requests."""

import json

import openai
import pytest
from aiohttp import web

from schemas.errors import SetupError
from tests.support.relayed import MockOpenAi
from tests.support.servers import contents, user
from tests.support.upstreams import gateway

KEY = "sk-upstream-secret"
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": NUMBER, "strict": True}}
    for name in ("add", "greet")
]


@pytest.fixture(scope="module")
def pair(loader):
    with pytest.MonkeyPatch.context() as patch, MockOpenAi() as upstream:
        patch.setenv("THEIR_KEY", f"{KEY}\n")
        for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
            patch.setenv(name, "for-someone-else")
        with gateway(
            loader, "ours", upstream=[upstream.url], upstream_key_env="THEIR_KEY"
        ) as server:
            yield server, upstream


@pytest.fixture
def relay(pair):
    return pair[0]


@pytest.fixture
def upstream(pair):
    mock = pair[1]
    mock.message, mock.finish_reason = {"content": "Hi"}, "stop"
    mock.pieces = mock.intercept = None
    mock.bodies.clear()
    return mock


def call(name, arguments, **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


def failure(relay, **fields):
    """The error, which a stream must end with too."""
    response = relay.post("chat/completions", messages=user("a"), **fields)
    streamed = relay.post("chat/completions", messages=user("a"), stream=True, **fields)
    assert response.json()["error"]["message"] in streamed.text.encode().decode("unicode_escape")
    assert '"finish_reason":"' not in streamed.text
    return response.status_code, response.json()["error"]["param"]


def test_chat_passes_through_with_only_the_upstreams_key(relay, upstream):
    upstream.message = {"content": "Hi", "reasoning": "Hm."}
    with openai.OpenAI(base_url=f"{relay.url}/v1", api_key="the-clients") as client:
        ask = {"messages": user("a"), "temperature": 0.5, "stop": "x", "max_completion_tokens": 9}
        reply = client.chat.completions.create(model="ours", **ask)
    message = reply.choices[0].message
    assert (reply.model, message.content, message.reasoning_content) == ("ours", "Hi", "Hm.")
    assert reply.usage.total_tokens == 5
    sent = {"messages": user("a"), "temperature": 0.5, "stop": ["x"], "max_tokens": 9}
    assert upstream.bodies == [{"model": "their-name", **sent}]
    assert upstream.headers[-1]["Authorization"] == f"Bearer {KEY}"
    assert "someone-else" not in str(upstream.headers)


def test_a_stream_keeps_its_pieces_and_usage(relay, upstream):
    upstream.pieces = [{"role": "assistant"}, {"content": "a"}, {"content": "b"}]
    events = relay.events(messages=user("a"), stream_options={"include_usage": True})
    assert list(filter(None, contents(events))) == ["a", "b"]
    assert events[-1]["usage"]["total_tokens"] == 5


def test_a_guided_choice_becomes_an_enum_and_its_answer_is_checked(relay, upstream):
    upstream.message = {"content": '{"choice": "caf\\u00e9"}'}
    assert relay.say(guided_choice=["café", "tea"], max_tokens=2) == "café"
    assert "".join(contents(relay.events(messages=user("a"), guided_choice=["café"]))) == "café"
    schema = upstream.bodies[0]["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["choice"]["enum"] == ["café", "tea"]
    assert failure(relay, guided_choice=["tea"]) == (502, "guided_choice")


def test_a_reply_that_breaks_its_schema_is_an_error_and_is_not_asked_for_again(relay, upstream):
    named = {"name": "number", "strict": True, "schema": NUMBER}
    shape = {"type": "json_schema", "json_schema": named}
    upstream.message = {"content": '{"n": 1}'}
    assert relay.say(response_format=shape) == '{"n": 1}'
    assert upstream.bodies[0]["response_format"] == shape
    upstream.message = {"content": '{"n": "one"}'}
    assert failure(relay, response_format=shape) == (502, "response_format")
    assert len(upstream.bodies) == 3


def test_a_refusal_and_a_filter_reach_the_client(relay, upstream):
    upstream.message = {"content": None, "refusal": "No."}
    message = relay.chat(guided_json=NUMBER)["choices"][0]["message"]
    assert (message["content"], message["refusal"]) == (None, "No.")
    upstream.finish_reason = "content_filter"
    assert relay.chat()["choices"][0]["finish_reason"] == "content_filter"


@pytest.mark.parametrize("second", [{"index": 1, "id": "b"}, {"index": 0, "id": "b"}, {"id": "b"}])
def test_streamed_calls_arrive_whole_however_they_are_numbered(relay, upstream, second):
    pieces = [call("add", '{"n"', index=0, id="a"), call(None, ": 1}", index=0)]
    upstream.pieces = [
        {"tool_calls": [each]} for each in (*pieces, call("greet", '{"n": 2}', **second))
    ]
    choices = [event["choices"][0] for event in relay.events(messages=user("a"), tools=TOOLS)]
    calls = [each for choice in choices for each in choice["delta"].get("tool_calls", ())]
    assert [(each["index"], each["id"], each["function"]["arguments"]) for each in calls] == [
        (0, "a", '{"n": 1}'),
        (1, "b", '{"n": 2}'),
    ]
    assert choices[-1]["finish_reason"] == "tool_calls"
    assert upstream.bodies[0]["tools"][0]["function"]["strict"] is True


def test_earlier_calls_go_back_as_they_came(relay, upstream):
    made = {"role": "assistant", "tool_calls": [call("add", '{"n": 1}', id="a", type="function")]}
    messages = [*user("a"), made, {"role": "tool", "tool_call_id": "a", "content": "2"}]
    relay.ok("chat/completions", messages=messages, tools=TOOLS)
    assert upstream.bodies[0]["messages"] == messages


@pytest.mark.parametrize(
    ("message", "fields", "param"),
    [
        ({"content": "Hi"}, {"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"tool_calls": [call("add", '{"n": "x"}')]}, {"tools": TOOLS}, "tools"),
        ({"tool_calls": [call("add", '{"n": 1}')]}, {"tools": TOOLS[1:]}, "tools"),
        ({"content": "Hi"}, {"logprobs": True}, "logprobs"),
    ],
)
def test_what_the_upstream_ignored_is_an_error(relay, upstream, message, fields, param):
    upstream.message = message
    assert failure(relay, **fields) == (502, param)


def test_fewer_replies_than_asked_for_is_an_error(relay, upstream):
    response = relay.post("chat/completions", messages=user("a"), n=2)
    assert (response.status_code, response.json()["error"]["param"]) == (502, "n")


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_budget": 8},
        {"guided_regex": "a"},
        {"guided_grammar": 'root ::= "a"'},
        {"choice_logprobs": True, "guided_choice": ["a"]},
        {"top_k": 5},
        {"logit_bias": {"1": 5}},
        {"min_tokens": 1},
        {"cache_salt": "mine"},
        {"guided_json": {"type": "nonsense"}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_cant_be_enforced_is_refused_and_never_sent(relay, upstream, fields):
    assert failure(relay, **fields) == (400, next(iter(fields)))
    assert not upstream.bodies


def test_values_that_ask_for_nothing_are_accepted(relay, upstream):
    assert relay.say(top_k=-1, min_p=0, reasoning_budget=-1, ignore_eos=False, user="me") == "Hi"


def test_only_data_urls_reach_the_upstream(relay, upstream):
    def ask(url):
        part = {"type": "image_url", "image_url": {"url": url}}
        return relay.post("chat/completions", messages=user([part])).status_code

    assert (ask(f"{upstream.url}/cat.png"), ask("data:image/png;base64,AAAA")) == (400, 200)
    assert len(upstream.bodies) == 1


def test_routes_that_need_tokens_are_refused(relay):
    questions = {"q": {"type": "noul", "instructions": "Is it?"}}
    for response in (
        relay.post("completions", model="ours", prompt="a"),
        relay.post("rerank", model="ours", query="a", documents=["a"]),
        relay.post("systemone", model="ours", state="a", questions=questions),
    ):
        assert response.status_code == 400
        assert "is a relay" in response.text


def test_embeddings_keep_their_order_and_the_format_asked_for(relay):
    with openai.OpenAI(base_url=f"{relay.url}/v1", api_key="unused") as client:
        reply = client.embeddings.create(model="ours", input=["a", "abc"])
    assert [each.embedding for each in reply.data] == [[1, 0.5], [3, 0.5]]
    assert relay.post("embeddings", input="a", dimensions=1).status_code == 502
    assert relay.post("embeddings", input="a", truncate=True).status_code == 400


def test_the_token_limit_gets_the_name_that_the_upstream_wants(loader):
    async def refuse_old_name(_, body):
        message = "'max_tokens' is not supported. Use 'max_completion_tokens' instead."
        refusal = web.json_response({"error": {"message": message}}, status=400)
        return refusal if "max_tokens" in body else None

    with MockOpenAi() as upstream, gateway(loader, "ours", upstream=[upstream.url]) as relay:
        upstream.intercept = refuse_old_name
        assert [relay.say(max_tokens=5), relay.say(max_tokens=5)] == ["Hi", "Hi"]
    assert [body.get("max_completion_tokens") for body in upstream.bodies] == [None, 5, 5]


@pytest.mark.parametrize(("theirs", "ours"), [(400, 400), (401, 502), (429, 429), (500, 502)])
def test_errors_keep_their_meaning_and_lose_the_key(relay, upstream, caplog, theirs, ours):
    async def fail(request, _):
        body = {"error": {"message": f"No good: {request.headers['Authorization']}"}}
        return web.json_response(body, status=theirs, headers={"Retry-After": "7"})

    upstream.intercept = fail
    response = relay.post("chat/completions", messages=user("a"), stream=True)
    assert response.status_code == ours
    assert response.headers.get("retry-after") == ("7" if theirs == 429 else None)
    assert ("No good" in response.text) == (theirs != 401)
    assert KEY not in json.dumps(response.json()) + caplog.text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"upstream_model": "other"}, "one of its own: their-name"),
        ({"upstream_key_env": "UNSET"}, "is not set"),
        ({"max_model_len": 100}, "max_model_len is not for a relayed model"),
        ({"dtype": "float32"}, "dtype is not for a relayed model"),
    ],
)
def test_wrong_settings_stop_the_start(loader, upstream, settings, cause):
    with (
        pytest.raises(SetupError, match=cause),
        gateway(loader, "a", upstream=[upstream.url], **settings),
    ):
        pass


@pytest.mark.parametrize(
    ("fields", "message", "reason"),
    [
        ({"guided_json": NUMBER}, {"content": "Once upon a"}, "length"),
        ({"guided_json": {}}, {"content": '{"a": NaN}'}, "stop"),
        ({"stop": "END"}, {"content": "The END is near"}, "stop"),
        ({"reasoning_effort": "none"}, {"reasoning": "Hm."}, "stop"),
    ],
)
def test_other_ways_to_ignore_a_request_are_caught(relay, upstream, fields, message, reason):
    upstream.message, upstream.finish_reason = message, reason
    assert failure(relay, **fields) == (502, *fields)


def test_a_cut_reply_never_looks_whole(relay, upstream):
    upstream.message, upstream.finish_reason = {"content": '{"n": 1'}, "model_length"
    assert relay.chat(guided_json=NUMBER)["choices"][0]["finish_reason"] == "length"
    upstream.finish_reason = "insufficient_system_resource"
    assert relay.post("chat/completions", messages=user("a")).status_code == 502


def test_the_server_wide_key_stays_with_the_server_wide_upstream(loader, monkeypatch):
    monkeypatch.setenv("HOSTED_KEY", KEY)
    with MockOpenAi() as hosted, MockOpenAi() as other:
        models = "a", {"model": "b", "upstream": [other.url]}
        with gateway(loader, *models, upstream=[hosted.url], upstream_key_env="HOSTED_KEY"):
            assert [KEY in str(each.headers) for each in (hosted, other)] == [True, False]
