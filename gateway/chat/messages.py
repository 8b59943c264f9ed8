"""A request's messages and tools as a chat template takes them."""

from typing import Any

from gateway.chat.template import TemplateFacts
from gateway.tools.prompted import Messages, with_tools_as_text
from schemas.chat import ChatRequest, Message


def template_inputs(
    request: ChatRequest, facts: TemplateFacts
) -> tuple[Messages, list[dict[str, Any]] | None]:
    messages = [_plain(message) for message in request.messages]
    # Shown tools that it may not call, a model tends to write a call as text.
    shown = request.tools if request.callable_functions else []
    tools = [{"type": "function", "function": tool.function.model_dump()} for tool in shown]
    if facts.call_format is None:
        return with_tools_as_text(messages, tools, has_system_role=facts.has_system_role), None
    return messages, tools or None


def _plain(message: Message) -> dict[str, Any]:
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.function.name, "arguments": call.function.arguments or {}},
        }
        for call in message.tool_calls
    ]
    fields = {
        "role": "system" if message.role == "developer" else message.role,
        "content": message.text,
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_call_id": message.tool_call_id,
        "tool_calls": calls or None,
    }
    return {name: value for name, value in fields.items() if value is not None}
