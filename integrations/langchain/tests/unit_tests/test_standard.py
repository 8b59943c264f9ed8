"""LangChain's standard suite."""

import pytest
from langchain_logitgate import ChatLogitgate
from langchain_tests.unit_tests import ChatModelUnitTests
from syrupy.filters import props


@pytest.fixture
def snapshot(snapshot):
    """A model records the versions of LangChain's packages, which change nothing here."""
    return snapshot.with_defaults(exclude=props("lc_versions"))


class TestStandard(ChatModelUnitTests):
    chat_model_class = ChatLogitgate

    @property
    def chat_model_params(self):
        choice = {"guided_choice": ["Yes", "No"], "choice_logprobs": True}
        return {"model": "small", "reasoning_budget": 0, **choice}

    @property
    def init_from_env_params(self):
        environment = {
            "LOGITGATE_API_KEY": "test,other",
            "LOGITGATE_BASE_URL": "http://localhost:9",
        }
        return (
            environment,
            {},
            {"openai_api_key": "test", "openai_api_base": "http://localhost:9/v1"},
        )

    @pytest.mark.xfail(
        reason="It loads only the classes that langchain-core lists.",
        raises=ValueError,
        strict=True,
    )
    def test_serdes(self, model, snapshot):
        super().test_serdes(model, snapshot)
