import openai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableBranch
from langchain_core.tracers.context import collect_runs
from langchain_logitgate import LogitgateDecider

TEAMS = {
    "instructions": "Which team should handle this?",
    "choices": {"billing": "Charges and refunds", "shipping": "Parcels and delivery"},
}
REFUND = "I was charged twice. Please refund one payment."
PARCEL = "My parcel has not been delivered."


async def test_a_decision_has_probabilities_and_is_traced(server):
    team = LogitgateDecider(**TEAMS, **server)
    with collect_runs() as collector:
        decision = team.invoke(REFUND)
    assert decision["choice"] == "billing"
    assert sum(decision["probabilities"].values()) == pytest.approx(1)
    assert decision["confidence"] == pytest.approx(2 * decision["probabilities"]["billing"] - 1)
    assert [run.outputs for run in collector.traced_runs] == [decision]
    states = [{"messages": [HumanMessage(text)]} for text in (PARCEL, REFUND)]
    assert await team.pick("choice").abatch(states) == ["shipping", "billing"]


def test_a_decision_is_the_condition_of_a_branch(server):
    is_billing = LogitgateDecider(**TEAMS, **server).pick("choice") | (lambda to: to == "billing")
    branch = RunnableBranch((is_billing, lambda text: text.upper()), lambda text: text)
    assert branch.batch([REFUND, PARCEL]) == [REFUND.upper(), PARCEL]


@pytest.mark.parametrize(("least", "choice"), [(0, "billing"), (1, "human")])
def test_the_fallback_is_chosen_below_the_threshold(server, least, choice):
    decision = LogitgateDecider(min_confidence=least, fallback="human", **TEAMS, **server).invoke(
        REFUND
    )
    assert (decision["choice"], [*decision["probabilities"]]) == (choice, ["billing", "shipping"])


def test_a_call_overrides_the_budget(thinker):
    team = LogitgateDecider(reasoning_budget=4, **TEAMS, **thinker)
    assert team.invoke(REFUND)["reasoning"]
    assert "reasoning" not in team.invoke(REFUND, reasoning_budget=0)


def test_the_server_refuses_an_unknown_argument_of_a_call(server):
    with pytest.raises(openai.BadRequestError, match="colour"):
        LogitgateDecider(**TEAMS, **server).invoke(REFUND, colour="red")
