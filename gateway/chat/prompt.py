"""From messages or plain text to token ids."""

import re
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, cast

from transformers import PreTrainedTokenizerBase

from backends.vocabulary import Vocabulary, mid_text_encodings
from gateway.chat.messages import template_inputs
from gateway.chat.template import TemplateFacts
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


class Prompter:
    """Its methods may take a while and are safe to call from any thread."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        facts: TemplateFacts,
        vocabulary: Vocabulary,
        context_length: int,
    ) -> None:
        self.has_template = bool(tokenizer.chat_template)
        self.end_of_text: int | None = tokenizer.eos_token_id
        self._tokenizer = tokenizer
        self._facts = facts
        self._vocabulary = vocabulary
        self._context_length = context_length
        self._max_characters = context_length * max(map(len, vocabulary.spellings))
        self._variables = facts.variables - _RESERVED_VARIABLES - set(tokenizer.special_tokens_map)
        tags = [text for text in tokenizer.get_added_vocab() if not text.isspace()]
        self._added_token = re.compile("|".join(map(re.escape, tags)) or "(?!)")
        # Each call sets on the shared tokenizer whether control tokens are parsed.
        self._lock = threading.Lock()

    def chat(self, request: ChatRequest) -> list[int]:
        if not self.has_template:
            raise InvalidRequestError(
                "This model has no chat template. Use /v1/completions, or start the server "
                "with --chat-template.",
                param="model",
            )
        messages, tools = template_inputs(request, self._facts)
        variables = self._template_variables(request)
        self._check_characters(self._texts([messages, tools, variables]), "messages")
        try:
            with self._lock:
                tokens = self._tokenizer.apply_chat_template(
                    messages,
                    tools=cast(Any, tools),
                    add_generation_prompt=request.opens_turn,
                    continue_final_message=request.continue_final_message,
                    sanitize_control_tokens=True,
                    return_dict=False,
                    tokenizer_kwargs={"verbose": False},
                    **variables,
                )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequestError(
                f"The model's chat template refused the messages: {first_line(error)}",
                param="messages",
            ) from error
        return self._check_prompt(cast(list[int], tokens), "messages")

    def plain(self, prompt: str | list[int], *, add_start: bool = True) -> list[int]:
        """The caller writes the whole prompt here, so control tokens in it count as such."""
        if isinstance(prompt, list):
            return self._check_prompt(prompt, "prompt")
        self._check_characters([prompt], "prompt")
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

    def _check_characters(self, texts: Iterable[str], param: str) -> None:
        """Refuses, without tokenising it, a text that even the longest tokens couldn't fit."""
        if (characters := sum(map(len, texts))) > self._max_characters:
            cause = f"the prompt has {characters} characters"
            raise ContextLengthError(cause, self._context_length, param=param)

    def _check_prompt(self, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise InvalidRequestError("The prompt is empty.", param=param)
        if len(tokens) >= self._context_length:
            cause = f"the prompt has {len(tokens)} tokens, which leaves no room for a reply"
            raise ContextLengthError(cause, self._context_length, param=param)
        self.check_tokens(tokens, param)
        return tokens
