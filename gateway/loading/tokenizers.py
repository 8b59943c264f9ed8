"""A model's tokenizer, with the chat template that the settings give it."""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from backends.checkpoint import Checkpoint, fetch_tokenizer, load_tokenizer
from schemas.config import ModelOptions
from schemas.errors import SetupError


def tokenizer_for(checkpoint: Checkpoint, options: ModelOptions) -> PreTrainedTokenizerBase:
    trust, folder, is_renamed = checkpoint.trusts_code, checkpoint.folder, checkpoint.is_renamed
    if options.tokenizer:
        folder, is_renamed = fetch_tokenizer(options.tokenizer, trusts_code=trust), False
    tokenizer = load_tokenizer(folder, is_renamed=is_renamed, trusts_code=trust)
    if options.chat_template:
        tokenizer.chat_template = template_text(options.chat_template)
    return tokenizer


def template_text(path_or_text: str) -> str:
    if "{{" in path_or_text or "{%" in path_or_text:
        return path_or_text
    try:
        return Path(path_or_text).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"can't read the chat template {path_or_text}: {error}") from error
