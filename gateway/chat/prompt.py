"""From messages or plain text to token ids."""

import asyncio
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, cast

from pydantic_core import to_json
from transformers import PreTrainedTokenizerBase

from backends.base import Backend
from backends.tickets import current_ticket
from backends.vision import Prompt, VisionProcessor
from backends.vocabulary import Vocabulary, mid_text_encodings
from gateway.chat.messages import template_inputs
from gateway.chat.template import TemplateFacts
from gateway.chat.tool_prompts import ToolPromptEncoder
from gateway.tools.prompted import Messages
from schemas.chat import THINKING_SWITCHES, ChatRequest
from schemas.errors import ContextLengthError, InvalidRequestError, first_line
from schemas.wire import suggestion

# Template variables travel as keywords of `apply_chat_template`, beside these.
_RESERVED_VARIABLES = frozenset(
    {
        *("add_generation_prompt", "chat_template", "continue_final_message", "conversation"),
        *("conversations", "max_length", "messages", "padding", "sanitize_control_tokens"),
        *("tokenize", "tools", "truncation"),
    }
)


_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for each in messages %}{{ each.content + '\\n' }}{% endfor %}"
)
_WORD_JOINER = "\u2060"
# Such a conversation takes under a millisecond.
_SHORT_MESSAGES, _SHORT_CHARACTERS = 8, 2048


class Prompter:
    """Its methods may take a while and are safe to call from any thread."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        facts: TemplateFacts,
        vocabulary: Vocabulary,
        backend: Backend,
        vision: VisionProcessor | None = None,
    ) -> None:
        self.takes_images = vision is not None
        self._vision = vision
        self.has_template = bool(tokenizer.chat_template)
        self.end_of_text: int | None = tokenizer.eos_token_id
        self._tokenizer = tokenizer
        self._facts = facts
        self._vocabulary = vocabulary
        self._backend = backend
        self._longest_token = max(map(len, vocabulary.spellings))
        self._variables = facts.variables - _RESERVED_VARIABLES - set(tokenizer.special_tokens_map)
        tags = [text for text in tokenizer.get_added_vocab() if not text.isspace()]
        self._added_token = re.compile("|".join(map(re.escape, tags)) or "(?!)")
        self._added_token_start = re.compile(f"(?={self._added_token.pattern}).", re.DOTALL)
        self._with_tools = ToolPromptEncoder(tokenizer)
        # Each call sets on the shared tokenizer whether control tokens are parsed.
        self._lock = threading.RLock()

    @property
    def _context_length(self) -> int:
        return self._backend.context_length  # An upstream's changes when it is started anew.

    async def chat_soon(self, request: ChatRequest) -> Prompt:
        """On a thread, unless it is so short that handing it over would cost more."""
        if not (_is_short(request) and self._lock.acquire(blocking=False)):
            return await asyncio.to_thread(self.chat, request)
        try:
            return self.chat(request)
        finally:
            self._lock.release()

    def chat(self, request: ChatRequest) -> Prompt:
        if not self.has_template:
            raise InvalidRequestError(
                "This model has no chat template. Use /v1/completions, or start the server "
                "with --chat-template.",
                param="model",
            )
        messages, tools = template_inputs(request, self._facts, takes_images=self.takes_images)
        encode = None
        if request.callable_functions:
            # A hit shows in the time, so cached tokens are shared as cached prompts are.
            scope = (current_ticket().tenant, request.cache_salt) if request.cache_prompt else None
            encode = partial(self._with_tools.encode, scope)
        prompt = self._render(
            messages,
            self._template_variables(request),
            "messages",
            encode,
            tools=tools,
            add_generation_prompt=request.opens_turn,
            continue_final_message=request.continue_final_message,
        )
        self._check_prompt(prompt.tokens, "messages")
        return prompt

    def own(self, messages: Messages, param: str, *, thinks: bool) -> Prompt:
        """A conversation that we wrote, up to the reply. The caller checks that it fits."""
        return self._render(
            messages,
            dict.fromkeys(THINKING_SWITCHES, thinks),
            param,
            add_generation_prompt=True,
            **({} if self.has_template else {"chat_template": _PLAIN_TEMPLATE}),
        )

    def _render(
        self,
        messages: Messages,
        variables: dict[str, Any],
        param: str,
        encode: Callable[..., list[int]] | None = None,
        /,
        **options: Any,
    ) -> Prompt:
        tools = self._tool_texts(options.get("tools"))
        self.check_characters(chain(self._texts([messages, variables]), tools), param)
        has_images = any(isinstance(message["content"], list) for message in messages)
        try:
            if self._vision and has_images:
                # A processor takes a variable that the template doesn't read for a setting.
                read = {name: variables[name] for name in variables.keys() & self._variables}
                return self._vision.encode(self._inert(messages), **self._inert(options | read))
            with self._lock:
                tokens = (encode or self._encode)(messages, **options, **variables)
        except Exception as error:  # A template is a program, and can raise anything.
            refuser = "processor" if has_images else "chat template"
            message = f"The model's {refuser} refused the {param}: {first_line(error)}"
            raise InvalidRequestError(message, param=param) from error
        return Prompt(tokens)

    def _encode(self, messages: Messages, **options: Any) -> list[int]:
        tokens = self._tokenizer.apply_chat_template(
            messages,
            sanitize_control_tokens=True,
            return_dict=False,
            tokenizer_kwargs={"verbose": False},
            **options,
        )
        return cast(list[int], tokens)

    def _inert(self, value: Any) -> Any:
        """The value with an invisible break in each control token, which then stays text."""
        if isinstance(value, dict):
            return {key: self._inert(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._inert, value))
        is_text = isinstance(value, str)
        return self._added_token_start.sub(rf"\g<0>{_WORD_JOINER}", value) if is_text else value

    def plain(self, prompt: str | list[int], *, add_start: bool = True) -> list[int]:
        """The caller writes the whole prompt here, so control tokens in it count as such."""
        if isinstance(prompt, list):
            return self._check_prompt(prompt, "prompt")
        self.check_characters([prompt], "prompt")
        start = self._tokenizer.bos_token
        add_start = add_start and not (start and prompt.startswith(start))
        with self._lock:
            tokens = self._tokenizer.encode(prompt, add_special_tokens=add_start, verbose=False)
        return self._check_prompt(tokens, "prompt")

    def markup(self, text: str) -> list[int]:
        """Our own text for the middle of a reply, in which control tokens count as such."""
        encode = partial(self._tokenizer.encode, add_special_tokens=False)
        with self._lock:
            candidates = list(mid_text_encodings(text, encode))
        exact = (tokens for tokens in candidates if self._vocabulary.decode(tokens) == text)
        return next(exact, candidates[0])

    def check_tokens(self, tokens: Iterable[int], param: str) -> None:
        if (largest := max(tokens, default=0)) >= len(self._vocabulary):
            raise InvalidRequestError(
                f"Token {largest} is outside the model's vocabulary of {len(self._vocabulary)}.",
                param=param,
            )

    def _template_variables(self, request: ChatRequest) -> dict[str, Any]:
        variables = request.template_variables
        # A template that reads no switch has no thinking, or has it ended by a budget of 0.
        if unknown := variables.keys() - self._variables - THINKING_SWITCHES:
            name = min(unknown)
            raise InvalidRequestError(
                f"The model's chat template has no variable `{name[:64]}` that a request can set"
                f"{suggestion(name, self._variables)}",
                param="chat_template_kwargs",
            )
        return variables

    def _texts(self, value: Any) -> Iterator[str]:
        """Every string in the value. transformers keeps those as text, but not an object's keys."""
        if isinstance(value, str):
            yield value
        elif isinstance(value, list):
            for item in value:
                yield from self._texts(item)
        elif isinstance(value, dict):
            for key, item in value.items():
                if found := self._added_token.search(key):
                    raise InvalidRequestError(f"A key can't hold the control token {found[0]}.")
                yield from self._texts(item)

    def _tool_texts(self, tools: list[dict[str, Any]] | None) -> Iterable[str]:
        """Texts that stand for the tools' length. One JSON text is far quicker than a walk."""
        if tools and self._with_tools.is_plain(written := to_json(tools)):
            return [written.decode()]
        return self._texts(tools)

    def check_characters(self, texts: Iterable[str], param: str) -> None:
        """Refuses, without tokenising it, a text that even the longest tokens couldn't fit."""
        most = self._context_length * self._longest_token
        if (characters := sum(map(len, texts))) > most:
            cause = f"the prompt has {characters} characters, where {most} could fit"
            raise ContextLengthError(cause, self._context_length, param=param)

    def _check_prompt(self, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise InvalidRequestError("The prompt is empty.", param=param)
        if len(tokens) >= self._context_length:
            cause = f"the prompt has {len(tokens)} tokens, which leaves no room for a reply"
            raise ContextLengthError(cause, self._context_length, param=param)
        self.check_tokens(tokens, param)
        return tokens


def _is_short(request: ChatRequest) -> bool:
    messages = request.messages
    if request.tools or request.chat_template_kwargs or len(messages) > _SHORT_MESSAGES:
        return False
    if any(each.has_images or each.model_fields_set - {"role", "content"} for each in messages):
        return False
    return sum(len(each.text) for each in messages) <= _SHORT_CHARACTERS
