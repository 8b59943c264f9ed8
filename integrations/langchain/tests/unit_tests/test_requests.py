"""What each class sends."""

from dataclasses import dataclass

import openai
import pytest
from langchain_core.documents import Document
from langchain_core.exceptions import IncompleteStreamError
from langchain_core.load import dumpd, load
from langchain_core.messages import AIMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_logitgate import ChatLogitgate, LogitgateDecider, LogitgateRerank
from pydantic import ValidationError, create_model


@pytest.fixture
def sent(recorder, monkeypatch):
    monkeypatch.setenv("LOGITGATE_BASE_URL", recorder.url)

    def body_of(runnable, given="Hello", **fields):
        with pytest.raises(openai.BadRequestError):
            runnable.invoke(given, **fields)
        return recorder.requests[-1].body

    return body_of


def test_a_call_overrides_the_constructor_field_by_field(sent):
    extra_body = {"top_k": 5, "min_p": 0.1, "reasoning_budget": 1}
    model = ChatLogitgate(reasoning_budget=0, guided_choice=["a"], extra_body=extra_body)
    plain = sent(model)
    assert plain.items() >= {"top_k": 5, "reasoning_budget": 0, "guided_choice": ["a"]}.items()

    bound = model.bind(choice_logprobs=True, guided_choice=["b"])
    changes = {"top_k": 7, "reasoning_budget": 9}
    assert sent(bound, guided_choice=["c"], extra_body=changes | {"guided_choice": ["d"]}) == (
        plain | changes | {"guided_choice": ["c"], "choice_logprobs": True}
    )
    assert sent(model, guided_choice=None)["guided_choice"] is None
    assert sent(model) == plain


@pytest.mark.parametrize("name", ["gpt-5-pro", "my-codex"])
def test_a_name_of_openais_changes_nothing(sent, name):
    body = sent(ChatLogitgate(model=name, temperature=0))
    assert body == sent(ChatLogitgate(model=None, temperature=0)) | {"model": name}


@pytest.mark.parametrize("name", ["use_responses_api", "use_previous_response_id"])
def test_the_responses_api_is_refused(name):
    with pytest.raises(ValidationError, match=name):
        ChatLogitgate(**{name: True})


def test_a_stream_of_several_replies_is_refused(recorder):
    with pytest.raises(ValueError, match="`n` must be 1"):
        next(ChatLogitgate(base_url=recorder.url).stream("Hello", n=2))


def test_a_stream_that_is_cut_short_raises(recorder):
    recorder.stream = [{"choices": [{"index": 0, "delta": {"role": "assistant", "content": "A"}}]}]
    with pytest.raises(IncompleteStreamError):
        list(ChatLogitgate(base_url=recorder.url).stream("Hello"))


@pytest.mark.filterwarnings("ignore::langchain_core._api.LangChainBetaWarning")
def test_a_model_is_saved_without_its_key_and_loads_again(sent, recorder, monkeypatch):
    model = ChatLogitgate(api_key="k-own", reasoning_budget=0, guided_choice=["a"])
    saved = dumpd(model)
    assert "k-own" not in str(saved)
    monkeypatch.setenv("LOGITGATE_API_KEY", "k-one,k-two")
    allowed = {"allowed_objects": [ChatLogitgate], "valid_namespaces": ["langchain_logitgate"]}
    assert sent(model) == sent(load(saved, secrets_from_env=True, **allowed))
    assert recorder.requests[-1].headers["Authorization"] == "Bearer k-one"


@dataclass
class Turn:
    messages: list


SAID = AIMessage("Hi", id="run-1", response_metadata={"model_name": "small"})
PLAIN = [{"role": "assistant", "content": "Hi"}]


@pytest.mark.parametrize(
    ("given", "state"),
    [
        ("Hi", "Hi"),
        ({"found": (Document("Hi", id="1"),), "tries": 2}, {"found": ["Hi"], "tries": 2}),
        (Turn([SAID]), {"messages": PLAIN}),
        (create_model("State", messages=list)(messages=[SAID]), {"messages": PLAIN}),
        (ChatPromptTemplate([SAID]).invoke({}), PLAIN),
    ],
)
def test_a_decision_reads_only_what_was_said(sent, given, state):
    assert sent(LogitgateDecider(choices=["a", "b"]), given)["state"] == state


@pytest.mark.parametrize("half", [{"fallback": "c"}, {"min_confidence": 0.5}])
def test_a_fallback_and_its_threshold_go_together(half):
    with pytest.raises(ValidationError, match="or neither"):
        LogitgateDecider(choices=["a", "b"], **half)


async def test_no_documents_need_no_request(recorder):
    rerank = LogitgateRerank(base_url=recorder.url)
    assert rerank.compress_documents([], "Hi") == await rerank.acompress_documents([], "Hi") == []
    assert recorder.requests == []
