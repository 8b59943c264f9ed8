"""From messages or plain text to token ids."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any, cast

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _get_template_variables

from backends.vocabulary import Vocabulary
from schemas.chat import ChatRequest, Message
from schemas.errors import ContextLengthError, InvalidRequestError, SetupError, first_line
from schemas.wire import suggestion

# A template that doesn't read these has no thinking to switch, so either value is already met.
_THINKING_SWITCHES = frozenset({"enable_thinking", "thinking"})
# Template variables travel as keywords of `apply_chat_template`, beside these.
_RESERVED_VARIABLES = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversation",
        "conversations",
        "max_length",
        "messages",
        "padding",
        "sanitize_control_tokens",
        "tokenize",
        "tools",
        "truncation",
    }
)
_MARK = "PROBE0REPLY"


class Prompter:
    """Its methods may take a while and are safe to call from any thread."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary, context_length: int
    ) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._context_length = context_length
        self._max_characters = context_length * max(map(len, vocabulary.spellings))
        # Each call sets on the shared tokenizer whether control tokens are parsed.
        self._lock = threading.Lock()
        self.reply_prefix, self._turn_end = read_turn_format(tokenizer)
        """What the template writes between its generation prompt and a reply: a space or none."""
        self._variables: frozenset[str] = frozenset()
        self.has_template = bool(tokenizer.chat_template)
        if self.has_template:
            variables = _get_template_variables(tokenizer.get_chat_template())
            self._variables = variables - _RESERVED_VARIABLES - set(tokenizer.special_tokens_map)

    def chat(self, request: ChatRequest) -> list[int]:
        if not self.has_template:
            raise InvalidRequestError(
                "This model has no chat template. Use /v1/completions, or start the server "
                "with --chat-template.",
                param="model",
            )
        messages = [_template_message(message) for message in request.messages]
        variables = self._check_variables(request.chat_template_kwargs)
        texts = [text for message in messages for text in message.values()]
        self._check_characters([*texts, *map(str, variables.values())], "messages")
        try:
            with self._lock:
                tokens = self._tokenizer.apply_chat_template(
                    messages,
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

    def replies(self, texts: Sequence[str], *, in_turn: bool) -> list[list[int]]:
        """Each text as the model would write it after a prompt, with the token that ends it."""
        end = self._turn_end if in_turn else self._tokenizer.eos_token_id
        if end is None:
            raise InvalidRequestError("This model has no end-of-turn token to score options with.")
        with self._lock:
            return [[*self._spell(text), end] for text in texts]

    def check_tokens(self, tokens: Iterable[int], param: str) -> None:
        if (largest := max(tokens, default=0)) >= len(self._vocabulary):
            raise InvalidRequestError(
                f"Token {largest} is outside the model's vocabulary of {len(self._vocabulary)}.",
                param=param,
            )

    def _spell(self, text: str) -> list[int]:
        # SentencePiece puts a space before a text's first word, unless something precedes it.
        for lead in ("", "\n"):
            tokens: list[int] = self._tokenizer.encode(
                lead + text, add_special_tokens=False, split_special_tokens=True, verbose=False
            )
            spellings = [self._vocabulary.text(token) for token in tokens]
            for skip in range(3):
                if b"".join(spellings[skip:]) == text.encode():
                    return tokens[skip:]
        raise InvalidRequestError(
            f"This model's tokenizer can't spell the option {text[:80]!r} exactly.",
            param="guided_choice",
        )

    def _check_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        if unknown := variables.keys() - self._variables - _THINKING_SWITCHES:
            name = min(unknown)
            raise InvalidRequestError(
                f"The model's chat template has no variable `{name[:64]}` that a request can set"
                f"{suggestion(name, self._variables)}",
                param="chat_template_kwargs",
            )
        return variables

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


def read_turn_format(tokenizer: PreTrainedTokenizerBase) -> tuple[str, int | None]:
    """The space, if any, that the template puts before a reply, and the token after one."""
    if not tokenizer.chat_template:
        return "", tokenizer.eos_token_id
    question = {"role": "user", "content": "Hello"}
    try:
        opened = tokenizer.apply_chat_template(
            [question], add_generation_prompt=True, tokenize=False
        )
        answered = tokenizer.apply_chat_template(
            [question, {"role": "assistant", "content": _MARK}], tokenize=False
        )
    except TemplateError as error:
        fault = "is not valid Jinja" if isinstance(error, TemplateSyntaxError) else "failed"
        raise SetupError(f"the chat template {fault}: {first_line(error)}") from error
    if question["content"] not in opened:
        raise SetupError("the chat template leaves out the user's message")
    before, _, after = str(answered).partition(_MARK)
    closing = tokenizer.encode(after.strip(), add_special_tokens=False)[:1]
    is_marker = closing and closing[0] in tokenizer.added_tokens_decoder
    return " " * (before == f"{opened} "), closing[0] if is_marker else tokenizer.eos_token_id


def _template_message(message: Message) -> dict[str, str]:
    content = message.content
    fields = {
        "role": "system" if message.role == "developer" else message.role,
        "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
        "name": message.name,
        "reasoning_content": message.reasoning_content,
    }
    return {name: value for name, value in fields.items() if value is not None}
