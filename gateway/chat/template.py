"""What a chat template reveals about its model, found by rendering small conversations."""

import re
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _get_template_variables

from gateway.tools.formats import NATIVE_FORMATS, CallFormat
from schemas.chat import THINKING_SWITCHES
from schemas.errors import SetupError, first_line

_KNOWN_MARKERS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)
_QUESTION = {"role": "user", "content": "PROBE0QUESTION"}
_AS_PARTS = """{%- set logitgate = namespace(messages=[]) -%}
{%- for each in messages -%}
{%- set content = each.content -%}
{%- set parts = [dict(type="text", text=content)] if content is string else content -%}
{%- set logitgate.messages = logitgate.messages + [dict(each, content=parts)] -%}
{%- endfor -%}
{%- set messages = logitgate.messages -%}
"""
_THOUGHT, _REPLY = "PROBE0THOUGHT", "PROBE0REPLY"


@dataclass(frozen=True)
class Markers:
    """What a thought lies between, and the whitespace that the template puts around that."""

    start: str
    end: str
    after_start: str = "\n"
    before_end: str = "\n"
    after_end: str = "\n\n"


@dataclass(frozen=True)
class TemplateFacts:
    turn_end: int | None
    """The token after a reply."""
    reply_prefix: str = ""
    """What the template writes between its generation prompt and a reply: a space or none."""
    variables: frozenset[str] = frozenset()
    has_system_role: bool = False
    markers: Markers | None = None
    call_format: CallFormat | None = None
    """None if the template has no tools, or writes their calls in a way that we don't know."""


def taking_strings(tokenizer: PreTrainedTokenizerBase, template: str) -> str:
    """Some vision models' templates read a message's content only as a list of parts."""
    candidates = (template, _AS_PARTS + template)
    shown = (_try_render(tokenizer, [_QUESTION], chat_template=each) for each in candidates)
    working = (
        each for each, text in zip(candidates, shown, strict=True) if _QUESTION["content"] in text
    )
    return next(working, template)


def read_template(
    tokenizer: PreTrainedTokenizerBase, markers: tuple[str, str] | None = None
) -> TemplateFacts:
    if not tokenizer.chat_template:
        return TemplateFacts(tokenizer.eos_token_id)
    try:
        opened = _render(tokenizer, [_QUESTION], add_generation_prompt=True)
        answered = _render(tokenizer, [_QUESTION, {"role": "assistant", "content": _REPLY}])
    except TemplateError as error:
        fault = "is not valid Jinja" if isinstance(error, TemplateSyntaxError) else "failed"
        raise SetupError(f"the chat template {fault}: {first_line(error)}") from error
    if _QUESTION["content"] not in opened:
        raise SetupError("the chat template leaves out the user's message")
    before, _, after = answered.partition(_REPLY)
    closing = tokenizer.encode(after.strip(), add_special_tokens=False)[:1]
    is_marker = closing and closing[0] in tokenizer.added_tokens_decoder
    system = {"role": "system", "content": _REPLY}
    return TemplateFacts(
        turn_end=closing[0] if is_marker else tokenizer.eos_token_id,
        reply_prefix=" " * (before == f"{opened} "),
        variables=_get_template_variables(tokenizer.get_chat_template()),
        has_system_role=_REPLY in _try_render(tokenizer, [system, _QUESTION]),
        markers=_markers(tokenizer, opened, markers),
        call_format=_call_format(tokenizer),
    )


def _render(tokenizer: PreTrainedTokenizerBase, messages: list[Any], **options: Any) -> str:
    return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))


def _try_render(tokenizer: PreTrainedTokenizerBase, messages: list[Any], **options: Any) -> str:
    try:
        return _render(tokenizer, messages, **options)
    except Exception:  # A template may refuse a conversation in any way.
        return ""


def _markers(
    tokenizer: PreTrainedTokenizerBase, opened: str, given: tuple[str, str] | None
) -> Markers | None:
    reply = {"role": "assistant", "reasoning_content": _THOUGHT, "content": _REPLY}
    switches = dict.fromkeys(THINKING_SWITCHES, True)
    shown = _try_render(tokenizer, [_QUESTION, reply], **switches)
    before, has_thought, after = shown.partition(_THOUGHT)
    between = after.partition(_REPLY)[0]

    template, added = tokenizer.get_chat_template(), tokenizer.get_added_vocab()
    in_template = [pair for pair in _KNOWN_MARKERS if pair[0] in template or pair[1] in template]
    in_tokenizer = [pair for pair in _KNOWN_MARKERS if pair[1] in added]
    derived = []
    if has_thought and _REPLY in after and (end := between.strip()):
        # Either a closing tag names its opening one, or the start is what the model writes first.
        written = before.removeprefix(opened).strip() if before.startswith(opened) else ""
        start = end.replace("/", "", 1) if re.fullmatch(r"[<\[]/\S+", end) else written
        derived = [(start, end)] if start else []
    if (pair := given or next(iter([*in_template, *derived, *in_tokenizer]), None)) is None:
        return None
    start, end = pair
    if start not in before or end not in between:
        return Markers(start, end)
    before_end, _, after_end = between.partition(end)
    return Markers(start, end, before.rpartition(start)[2], before_end, after_end)


def _call_format(tokenizer: PreTrainedTokenizerBase) -> CallFormat | None:
    """The format in which the template itself writes a call, if it also shows the tools."""
    parameters = {"type": "object", "properties": {"key": {"type": "string"}}}
    function = {"name": "probe", "description": _THOUGHT, "parameters": parameters}
    arguments = {"key": "value"}
    call = {
        "id": "call00000",
        "type": "function",
        "function": {"name": "probe", "arguments": arguments},
    }
    shown = _try_render(
        tokenizer,
        [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}],
        tools=[{"type": "function", "function": function}],
    )
    written = (shape for shape in NATIVE_FORMATS if shape.write("probe", arguments) in shown)
    return next(written, None) if _THOUGHT in shown else None
