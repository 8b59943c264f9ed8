"""Tokenising in which only a model's own prompt can hold a control token."""

import json
import re
import secrets
from collections.abc import Sequence

from tokenizers import AddedToken, Tokenizer
from tokenizers.models import Unigram
from transformers import PreTrainedTokenizerBase

from schemas.errors import SetupError


def secret() -> str:
    """A marker that no caller's text holds. It is digits, which normalisers leave alone."""
    return str(10**30 + secrets.randbelow(9 * 10**30))


class PlainTokenizer:
    """Reads every text as plain: its own "[SEP]" stays text. Any thread may use it.

    A control token is read only under a secret alias, which `trusted` writes.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str = "") -> None:
        """A tag that the template writes, such as `<think>`, is a control token too."""
        if not tokenizer.is_fast:
            raise SetupError("it needs a tokenizer of the `tokenizers` library")
        controls = {
            token: entry
            for token, entry in tokenizer.added_tokens_decoder.items()
            if entry.special or (entry.content.startswith(("<", "[")) and entry.content in template)
        }
        self.inner = _without(controls, tokenizer.backend_tokenizer)
        self._shield, stem = secret(), secret()
        self._aliases = {entry.content: f"<{stem}{token}>" for token, entry in controls.items()}
        self.inner.add_tokens(
            [_like(entry, self._aliases[entry.content]) for entry in controls.values()]
        )
        self._meanings = {
            self.inner.token_to_id(self._aliases[entry.content]): token
            for token, entry in controls.items()
        }
        longest_first = sorted(self._aliases, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def shielded(self, text: str) -> str:
        """A caller's text, safe to put inside one that will be `trusted`."""
        return self._control.sub(lambda found: self._shield.join(found[0]), text)

    def trusted(self, text: str) -> str:
        """A model's own text, such that its control tokens are read as those."""
        aliased = self._control.sub(lambda found: self._aliases[found[0]], text)
        return aliased.replace(self._shield, "")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self.inner.encode_batch_fast(texts, add_special_tokens=False)
        return [self.meant(each.ids) for each in encodings]

    def meant(self, ids: Sequence[int]) -> list[int]:
        """The model's ids for those of `inner`."""
        return list(map(self._meanings.get, ids, ids, strict=True))

    def cut(self, text: str, tokens: int, *, keeps_end: bool) -> str:
        offsets = self.inner.encode(text, add_special_tokens=False).offsets
        if len(offsets) <= tokens:
            return text
        return text[offsets[-tokens][0] :] if keeps_end else text[: offsets[tokens - 1][1]]


def _without(controls: dict[int, AddedToken], original: Tokenizer) -> Tokenizer:
    """A copy that finds none of these in a text, and keeps every id."""
    saved = original.to_str()
    if isinstance(original.model, Unigram):
        # Here they are also ordinary pieces, with the best score of all. So they get other names.
        fields, stem = json.loads(saved), secret()
        names = {entry.content: f"<{stem}{token}>" for token, entry in controls.items()}
        for piece in fields["model"]["vocab"]:
            piece[0] = names.get(piece[0], piece[0])
        for added in fields["added_tokens"]:
            added["content"] = names.get(added["content"], added["content"])
        copy: Tokenizer = Tokenizer.from_str(json.dumps(fields))
    else:
        copy = Tokenizer.from_str(saved)
        copy.add_special_tokens([each.content for each in controls.values() if not each.special])
    copy.no_truncation()
    copy.no_padding()
    copy.encode_special_tokens = True
    return copy


def _like(entry: AddedToken, content: str) -> AddedToken:
    flags = ("single_word", "lstrip", "rstrip", "normalized")
    return AddedToken(content, **{flag: getattr(entry, flag) for flag in flags})
