"""LangChain's standard suite, against the real server."""

import openai
import pytest
from langchain_core.exceptions import OutputParserException
from langchain_logitgate import ChatLogitgate
from langchain_tests.integration_tests import ChatModelIntegrationTests

from tests.support.models import SMOLLM

USAGE_DETAILS = ["reasoning_output", "cache_read_input"]

# langchain-openai gives these for ChatOpenAI too.
pytestmark = pytest.mark.filterwarnings(
    "ignore:Pydantic serializer warnings", "ignore:Received a Pydantic BaseModel V1 schema"
)


def needs_a_stronger_model(reason, raises):
    return pytest.mark.xfail(reason=reason, raises=raises, strict=True)


def ask(model, stream):
    if not stream:
        return model.invoke("Hello")
    first, *rest = model.stream("Hello")
    return first + rest


class TestStandard(ChatModelIntegrationTests):
    chat_model_class = ChatLogitgate
    model_override_value = "gpt-5-pro"
    supports_json_mode = True
    supports_anthropic_inputs = True

    @pytest.fixture(autouse=True)
    def _servers(self, server, thinker):
        self.server, self.thinker = server, thinker

    @property
    def chat_model_params(self):
        # Left to itself, the model repeats a call until the server's limit.
        one_call = {"extra_body": {"parallel_tool_calls": False}}
        return {"model": SMOLLM, "temperature": 0, "max_tokens": 128, **one_call, **self.server}

    @property
    def supported_usage_metadata_details(self):
        return {"invoke": USAGE_DETAILS, "stream": USAGE_DETAILS}

    def invoke_with_reasoning_output(self, *, stream=False):
        return ask(ChatLogitgate(reasoning_budget=4, guided_choice=["Hi"], **self.thinker), stream)

    def invoke_with_cache_read_input(self, *, stream=False):
        return ask(ChatLogitgate(max_tokens=1, **self.server), stream)

    @needs_a_stronger_model("It answers in prose when a call is optional.", AssertionError)
    @pytest.mark.parametrize("model", [{}, {"output_version": "v1"}], indirect=True)
    def test_agent_loop(self, model):
        super().test_agent_loop(model)

    @needs_a_stronger_model("It omits a key that only the prompt asks for.", OutputParserException)
    def test_json_mode(self, model):
        super().test_json_mode(model)

    @needs_a_stronger_model("It repeats the tool's description without end.", AssertionError)
    def test_unicode_tool_call_integration(self, model):
        super().test_unicode_tool_call_integration(model)

    @needs_a_stronger_model("It never ends a string.", openai.LengthFinishReasonError)
    def test_structured_output_optional_param(self, model):
        super().test_structured_output_optional_param(model)
