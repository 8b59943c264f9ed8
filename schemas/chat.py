"""POST /v1/chat/completions."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NotRequired, Self, TypedDict, get_args

from pydantic import Field, field_validator, model_validator

from schemas.generation import MAX_TOP_LOGPROBS, Envelope, GenerationRequest, ReplyChoice
from schemas.tools import MAX_TOOLS, Function, NamedTool, PastToolCall, Tool, ToolCall
from schemas.wire import Tagged, Unsupported, Wire, field_error, neutral_at

MAX_MESSAGES = 10_000

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ImageDetail = Literal["auto", "low", "high", "original"]
Budget = Annotated[int, Field(ge=-1, lt=2**31)]

EFFORT_BUDGETS = dict(zip(get_args(Effort), (0, 128, 1024, 2048, 4096, 8192, 16384), strict=True))
THINKING_SWITCHES = frozenset({"enable_thinking", "thinking"})
_BUDGET_ALIASES = ("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget")


class ImageUrl(Wire):
    url: str
    """A base64 data URL."""
    detail: ImageDetail = "auto"

    @model_validator(mode="before")
    @classmethod
    def _a_string_is_the_url(cls, data: Any) -> Any:
        return {"url": data} if isinstance(data, str) else data


class ContentPart(Tagged):
    harmless = frozenset({"annotations", "cache_control", "id", "index", "prompt_cache_breakpoint"})
    unsupported: ClassVar[Mapping[str, Unsupported]] = dict.fromkeys(
        ("input_audio", "file"), Unsupported(nearest="text")
    )
    shapes = {"text": ("text",), "image_url": ("image_url",)}

    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_string_is_text(cls, data: Any) -> Any:
        return {"type": "text", "text": data} if isinstance(data, str) else data


class Message(Wire):
    # Clients send an earlier reply back whole, with the fields that the SDK added to it.
    harmless = frozenset({"annotations", "parsed", "refusal"})
    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        "audio": Unsupported(),
        "function_call": Unsupported(nearest="tool_calls"),
    }
    aliases: ClassVar[Mapping[str, str]] = {"reasoning": "reasoning_content"}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[ContentPart] | str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastToolCall] = []
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "\n".join(part.text for part in content)

    @property
    def parts(self) -> list[ContentPart]:
        """Empty if the content is a string."""
        return self.content if isinstance(self.content, list) else []

    @property
    def has_images(self) -> bool:
        return any(part.image_url for part in self.parts)

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.has_images and self.role != "user":
            raise field_error("content", "only a user message can hold images")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise field_error("content", f"a {self.role} message needs it")
        if self.tool_calls and self.role != "assistant":
            raise field_error("tool_calls", "only an assistant message has them")
        return self


class ChatRequest(GenerationRequest):
    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        **GenerationRequest.unsupported,
        "functions": Unsupported(([],), "tools"),
        "function_call": Unsupported(("none", "auto"), "tool_choice"),
        **dict.fromkeys(("audio", "moderation", "web_search_options"), Unsupported()),
        "chat_template": Unsupported(nearest="chat_template_kwargs"),
        **neutral_at(add_special_tokens=False, echo=False, include_reasoning=True),
        "reasoning_format": Unsupported(("auto", "deepseek")),
        "modalities": Unsupported((["text"],)),
        "verbosity": Unsupported(("medium",), "max_tokens"),
    }

    aliases: ClassVar[Mapping[str, str]] = {
        **GenerationRequest.aliases,
        **dict.fromkeys(_BUDGET_ALIASES, "reasoning_budget"),
    }

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    continue_final_message: bool = False
    """Go on from the last message instead of starting a new turn."""
    add_generation_prompt: bool | None = None
    """By default true, unless the last message is continued."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the model's chat template."""
    reasoning_budget: Budget | None = None
    """How many tokens the model may think for. 0 is no thinking, and -1 no cap."""
    reasoning_effort: Effort | None = None
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True

    @property
    def budget(self) -> int | None:
        """The tightest cap on thinking that the request gives, if any."""
        if any(self.chat_template_kwargs.get(name) is False for name in THINKING_SWITCHES):
            return 0
        given = [self.reasoning_budget, EFFORT_BUDGETS.get(self.reasoning_effort)]
        if caps := [cap for cap in given if cap is not None and cap >= 0]:
            return min(caps)
        # Scoring needs a closed thought, so it thinks only when asked, and always within a cap.
        if self.choice_logprobs:
            return 0 if self.reasoning_budget is None else 2**31
        return None

    @property
    def template_variables(self) -> dict[str, Any]:
        """An effort switches thinking on, and a budget of 0 switches it off."""
        variables = self.chat_template_kwargs
        if self.budget == 0:
            return variables | dict.fromkeys(THINKING_SWITCHES, False)
        if self.reasoning_effort:
            return variables | dict.fromkeys(THINKING_SWITCHES, True)
        return variables

    @property
    def callable_functions(self) -> list[Function]:
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, NamedTool):
            return [each for each in functions if each.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else functions

    @property
    def requires_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def allows_several_calls(self) -> bool:
        """A tool that is named is called once."""
        return self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool)

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def opens_turn(self) -> bool:
        return not self.continue_final_message and self.add_generation_prompt is not False

    @field_validator("chat_template_kwargs")
    @classmethod
    def _null_is_unset(cls, variables: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in variables.items() if value is not None}

    @model_validator(mode="before")
    @classmethod
    def _lift_budget(cls, data: Any) -> Any:
        """Some clients put the budget among the template's variables."""
        variables = data.get("chat_template_kwargs") if isinstance(data, dict) else None
        if not isinstance(variables, dict) or variables.get("reasoning_budget") is None:
            return data
        others = dict(variables)
        budget = others.pop("reasoning_budget")
        if data.get("reasoning_budget") not in (None, budget):
            raise field_error("reasoning_budget", "is given twice, with different values")
        return data | {"reasoning_budget": budget, "chat_template_kwargs": others}

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise field_error("tools", "two of them have the same name")
        if self.requires_call and not self.callable_functions:
            raise field_error("tool_choice", "asks for a tool that isn't in `tools`")
        # Agents send the schema of their final answer on every turn, also on one that must call.
        if self.requires_call and self.constraint and self.constraint.kind != "schema":
            raise field_error("tool_choice", f"leaves no text for `{self.constraint.param}`")
        if self.callable_functions:
            for field in ("choice_logprobs", "ignore_eos", "min_tokens"):
                if getattr(self, field):
                    raise field_error(field, "can't go with `tools`")
        return self

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise field_error("top_logprobs", "needs `logprobs: true`")
        if self.continue_final_message and self.add_generation_prompt:
            raise field_error("add_generation_prompt", "can't go with `continue_final_message`")
        return self


class TopLogprob(TypedDict):
    token: str
    bytes: list[int]
    logprob: float


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class AssistantMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str
    reasoning: str
    """The same thought, under the name that vLLM's and Ollama's clients read."""
    tool_calls: list[ToolCall]
    refusal: str


class ChatChoice(ReplyChoice):
    """A whole reply has `message`; a streamed chunk has `delta`."""

    message: NotRequired[AssistantMessage]
    delta: NotRequired[AssistantMessage]
    logprobs: ChatLogprobs | None


class ChatCompletion(Envelope):
    choices: list[ChatChoice]
