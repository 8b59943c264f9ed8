"""A request's messages and tools as a chat template takes them."""

from itertools import groupby
from typing import Any

from gateway.chat.template import TemplateFacts
from gateway.images import Picture, check_count, decode, refuse_pictures
from gateway.tools.prompted import Messages, with_tools_as_text
from schemas.chat import ChatRequest, ContentPart, Message


def template_inputs(
    request: ChatRequest, facts: TemplateFacts, *, takes_images: bool
) -> tuple[Messages, list[dict[str, Any]] | None]:
    """Decodes any images, so call it off the event loop."""
    pictures = [_pictures(message, at) for at, message in enumerate(request.messages)]
    all_pictures = [picture for own in pictures for picture in own]
    if not takes_images:
        refuse_pictures(all_pictures)
    check_count(all_pictures, "messages")
    messages = list(map(_plain, request.messages, pictures, strict=True))
    # Shown tools that it may not call, a model tends to write a call as text.
    shown = request.tools if request.callable_functions else []
    tools = [{"type": "function", "function": tool.function.model_dump()} for tool in shown]
    if facts.call_format is None:
        return with_tools_as_text(messages, tools, has_system_role=facts.has_system_role), None
    return messages, tools or None


def _pictures(message: Message, at: int) -> list[Picture]:
    return [
        Picture.from_url(image.url, f"messages[{at}].content[{place}]", image.detail)
        for place, part in enumerate(message.parts)
        if (image := part.image_url)
    ]


def _parts(parts: list[ContentPart], pictures: list[Picture]) -> list[dict[str, Any]]:
    images = map(decode, pictures)
    written: list[dict[str, Any]] = []
    for is_text, run in groupby(parts, lambda part: part.type == "text"):
        if is_text:
            written.append({"type": "text", "text": "\n".join(part.text for part in run)})
        else:
            written += [{"type": "image", "image": next(images)} for _ in run]
    return written


def _plain(message: Message, pictures: list[Picture]) -> dict[str, Any]:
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
        "content": _parts(message.parts, pictures) if pictures else message.text,
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_call_id": message.tool_call_id,
        "tool_calls": calls or None,
    }
    return {name: value for name, value in fields.items() if value is not None}
