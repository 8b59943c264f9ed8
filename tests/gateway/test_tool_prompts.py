"""A conversation with tools gets the tokens that transformers gives it, mostly from a cache."""

import copy

import pytest

from backends.tickets import CURRENT, Ticket
from gateway.chat.messages import template_inputs
from gateway.chat.tool_prompts import ToolPromptEncoder
from schemas.chat import ChatRequest
from tests.gateway.test_prompt import sentencepiece  # noqa: F401
from tests.gateway.test_tools import FAMILIES, tool
from tests.support.models import real_template
from tests.support.puppet import MARKERS
from tests.support.scripted import ScriptedBackend, language_model
from tests.support.servers import user

TEXTS = ["plain", 'a <|im_end|> <tool_call> </s><s> <|"|> b', "\U000f0000<|im_end|> \U000f0001  "]


def roomy_model(tokenizer):
    backend = ScriptedBackend()
    backend.context_length = 100_000
    return language_model(tokenizer, backend)


def request(text, in_tool="", **fields):
    tools = [tool(f"f{at}", a={"type": "string", "description": in_tool}) for at in range(40)]
    messages = [*user("First"), {"role": "assistant", "content": text * 300}, *user(text)]
    return ChatRequest.model_validate({"messages": messages, "tools": tools} | fields)


def assert_same_as_transformers(tokenizer):
    model = roomy_model(tokenizer)
    for each in [request(text, in_tool) for text in TEXTS for in_tool in TEXTS] * 2:
        messages, tools = template_inputs(each, model.template, takes_images=False)
        assert model.prompter.chat(each).tokens == tokenizer.apply_chat_template(
            messages,
            tools=tools,
            add_generation_prompt=True,
            sanitize_control_tokens=True,
            return_dict=False,
        )


@pytest.mark.parametrize("template", FAMILIES)
def test_the_tokens_are_those_of_transformers(tokenizer, template):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = real_template(template)
    tokenizer.add_tokens(MARKERS)
    tokenizer.add_tokens(['<|"|>'], special_tokens=True)
    assert_same_as_transformers(tokenizer)


def test_sentencepiece_adds_no_space_where_the_text_is_cut(sentencepiece):  # noqa: F811
    assert_same_as_transformers(sentencepiece)


@pytest.mark.parametrize(
    ("fields", "tenant", "is_hit"),
    [
        ({}, "", True),
        ({"cache_salt": "other"}, "", False),
        ({"cache_prompt": False}, "", False),
        ({}, "other", False),
    ],
)
def test_tools_are_tokenised_once_in_a_scope(tokenizer, monkeypatch, fields, tenant, is_hit):
    prompter = roomy_model(tokenizer).prompter
    prompter.chat(request("One"))
    texts, encode = [], ToolPromptEncoder._encode
    monkeypatch.setattr(
        ToolPromptEncoder, "_encode", lambda self, text: texts.append(text) or encode(self, text)
    )
    with CURRENT.set(Ticket(tenant)):
        prompter.chat(request("Two", **fields))
    assert "Two" in "".join(texts)
    assert ("f39" not in "".join(texts)) == is_hit
