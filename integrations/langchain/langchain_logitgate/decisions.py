"""A choice among named options, as a runnable."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, NotRequired, Self, TypedDict

from langchain_core.documents import Document
from langchain_core.messages import BaseMessage, convert_to_openai_messages
from langchain_core.prompt_values import ChatPromptValue, PromptValue
from langchain_core.runnables import RunnableConfig, RunnableSerializable
from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import to_jsonable_python

from langchain_logitgate._endpoint import Endpoint, Json

_ROUTE = "/systemone"
_QUESTION = "decision"


class Decision(TypedDict):
    choice: str
    """The likeliest option, or the fallback."""
    probabilities: dict[str, float]
    """By option. They sum to 1."""
    confidence: float
    """0 when the options are equally likely, and 1 when one is certain."""
    reasoning: NotRequired[str]
    """The model's thought, if it had one."""


class LogitgateDecider(Endpoint, RunnableSerializable[Any, Decision]):
    """Picks the option that fits its input: text, messages, documents, or a state that holds them.

    Keyword arguments of a call are sent as fields of the request.

    Example:
        ```python
        team = LogitgateDecider(instructions="Which team?", choices=["billing", "shipping"])
        team.pick("choice").invoke("I was charged twice.")
        ```
    """

    # Of two bases, pydantic takes the last one's settings, and a runnable ignores extra arguments.
    model_config = ConfigDict(extra="forbid")

    choices: Annotated[dict[str, str | None] | list[str], Field(min_length=1)]
    """The options' names, alone or with descriptions."""
    instructions: str | None = None
    """The question that the options answer."""
    reasoning_budget: int | None = Field(default=None, ge=-1)
    """Tokens of thought before the decision: none by default, and -1 is no cap."""
    min_confidence: float | None = Field(default=None, ge=0, le=1)
    fallback: str | None = None
    """The choice below `min_confidence`. It need not be an option, and the model isn't shown it."""

    @model_validator(mode="after")
    def _check_fallback(self) -> Self:
        if (self.min_confidence is None) != (self.fallback is None):
            raise ValueError("give both `min_confidence` and `fallback`, or neither")
        return self

    def invoke(
        self,
        input: Any,  # noqa: A002 - LangChain's name for it.
        config: RunnableConfig | None = None,
        **kwargs: Any,
    ) -> Decision:
        def decide(state: Any) -> Decision:
            body = self._request(state, kwargs)
            return self._decision(self.client.post(_ROUTE, body=body, cast_to=Json))

        return self._call_with_config(decide, input, config)

    async def ainvoke(
        self,
        input: Any,  # noqa: A002
        config: RunnableConfig | None = None,
        **kwargs: Any,
    ) -> Decision:
        async def decide(state: Any) -> Decision:
            body = self._request(state, kwargs)
            return self._decision(await self.async_client.post(_ROUTE, body=body, cast_to=Json))

        return await self._acall_with_config(decide, input, config)

    def _request(self, state: Any, fields: Json) -> Json:
        criteria = dict.fromkeys(self.choices) if isinstance(self.choices, list) else self.choices
        question = {"type": "choice", "instructions": self.instructions, "criteria": criteria}
        fields = {"reasoning_budget": self.reasoning_budget} | fields
        return self._body(state=_plain(state), questions={_QUESTION: question}, **fields)

    def _decision(self, reply: Json) -> Decision:
        answer = reply["answers"][_QUESTION]
        decision = Decision(
            choice=answer["choice"],
            probabilities=answer["probabilities"],
            confidence=answer["confidence"],
        )
        if self.fallback is not None and answer["confidence"] < self.min_confidence:
            decision["choice"] = self.fallback
        if "reasoning" in answer:
            decision["reasoning"] = answer["reasoning"]
        return decision


def _plain(state: Any) -> Any:
    """JSON with what a message or document says, without the ids and usage that would distract."""
    match state:
        case BaseMessage():
            return convert_to_openai_messages(state)
        case Document():
            return state.page_content
        case ChatPromptValue():
            return _plain(state.to_messages())
        case PromptValue():
            return state.to_string()
        case BaseModel():
            return _plain(dict(state))
        case Mapping():
            return {key: _plain(value) for key, value in state.items()}
        case list() | tuple():
            return [_plain(value) for value in state]
        case _ if dataclasses.is_dataclass(state):
            names = [field.name for field in dataclasses.fields(state)]
            return {name: _plain(getattr(state, name)) for name in names}
        case _:
            return to_jsonable_python(state)
