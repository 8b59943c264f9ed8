"""What each token id spells. Grammar masks and reply text read the same table, so they agree."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import xgrammar
from transformers import PreTrainedTokenizerBase

from schemas.errors import SetupError

_SAMPLE = "Tokenisation of uncommon words: 1234 zyxwvut."


@dataclass(frozen=True)
class Vocabulary:
    spellings: tuple[bytes, ...]
    """One for each row of the model's head; empty where the tokenizer has no such token."""
    control_tokens: frozenset[int]
    stop_tokens: frozenset[int]
    encode: Callable[[str], list[int]]
    """Tokenises plain text, in which nothing is a control token. Any thread may call it."""

    def __len__(self) -> int:
        return len(self.spellings)

    @cached_property
    def alphabet(self) -> frozenset[int]:
        """The bytes that a reply can hold."""
        return frozenset(self.text_of(range(len(self))))

    @cached_property
    def ids(self) -> dict[bytes, int]:
        return {self.text(token): token for token in range(len(self))}

    def text(self, token: int) -> bytes:
        """What the token adds to a reply. Control tokens add nothing."""
        return b"" if token in self.control_tokens else self.spellings[token]

    def spell(self, text: str) -> list[int] | None:
        """The tokenizer's tokens for a text in the middle of a reply, if they are exact."""
        known = (tokens for tokens in mid_text_encodings(text, self.encode) if self._holds(tokens))
        return next((each for each in known if self.text_of(each) == text.encode()), None)

    def _holds(self, tokens: Iterable[int]) -> bool:
        return max(tokens, default=0) < len(self)

    def text_of(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.text, tokens))

    def decode(self, tokens: Iterable[int]) -> str:
        """The tokens as they are spelled, control tokens included."""
        return b"".join(self.spellings[token] for token in tokens).decode(errors="replace")


NO_TOKENS = Vocabulary((), frozenset(), frozenset(), lambda _: [])


def mid_text_encodings(text: str, encode: Callable[[str], list[int]]) -> Iterator[list[int]]:
    """Candidates for a text that follows other text. The caller takes the first that is exact."""
    # SentencePiece puts a space before a text's first word, unless something precedes it.
    for lead in ("", "\n"):
        tokens = encode(lead + text)
        yield from (tokens[skip:] for skip in range(3))


def shared_length(sequences: Iterable[Sequence[int]]) -> int:
    """How many leading tokens all the sequences have in common."""
    # The first and the last in order differ no later than any other two.
    ordered = sorted(map(tuple, sequences))
    pairs = zip(ordered[0], ordered[-1], strict=False)
    return next((at for at, (low, high) in enumerate(pairs) if low != high), len(ordered[0]))


def check_tokenizer_fits(tokenizer: PreTrainedTokenizerBase, size: int) -> None:
    # Gemma 3's text-only checkpoints keep an image marker that their embeddings lack. Control
    # tokens never come from plain text, so they may stick out.
    beyond = {token for token in tokenizer.get_vocab().values() if token >= size}
    if beyond - _control_tokens(tokenizer):
        raise SetupError(
            f"the tokenizer has {len(tokenizer)} tokens, more than the model's vocabulary of {size}"
        )


def read_vocabulary(
    tokenizer: PreTrainedTokenizerBase, size: int, stop_tokens: frozenset[int]
) -> Vocabulary:
    check_tokenizer_fits(tokenizer, size)
    spellings = _spellings(tokenizer, size)
    sample = tokenizer.encode(_SAMPLE, add_special_tokens=False)
    expected = str(tokenizer.decode(sample, clean_up_tokenization_spaces=False))
    if b"".join(spellings[token] for token in sample).strip() != expected.strip().encode():
        raise SetupError(f"the text of a {type(tokenizer).__name__} can't be read token by token")
    return Vocabulary(
        spellings=tuple(spellings),
        control_tokens=_control_tokens(tokenizer),
        stop_tokens=frozenset(token for token in stop_tokens if 0 <= token < size),
        # A copy, because each call sets on the tokenizer whether it parses control tokens.
        encode=partial(
            copy.deepcopy(tokenizer).encode,
            add_special_tokens=False,
            split_special_tokens=True,
            verbose=False,
        ),
    )


def _control_tokens(tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    added = tokenizer.added_tokens_decoder.items()
    return frozenset(tokenizer.all_special_ids) | {token for token, entry in added if entry.special}


def _spellings(tokenizer: PreTrainedTokenizerBase, size: int) -> list[bytes]:
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=size, stop_token_ids=[0])
    if info.vocab_type is not xgrammar.VocabType.RAW:
        spellings = list(info.decoded_vocab)
        # Added tokens are stored as plain text, not in the byte alphabet of the others.
        for token, entry in tokenizer.added_tokens_decoder.items():
            if token < size:
                spellings[token] = entry.content.encode()
        return spellings
    # Word-based tokenizers imply spaces, which show only when a token follows another.
    anchor = tokenizer.encode("a", add_special_tokens=False)
    lead = len(tokenizer.decode(anchor))
    pairs = [[*anchor, token] for token in range(size)]
    texts = tokenizer.decode(pairs, clean_up_tokenization_spaces=False)
    return [text[lead:].encode() for text in texts]
