"""From a query and its documents to a cross-encoder's inputs."""

from collections.abc import Sequence

from tokenizers import Encoding, Tokenizer
from transformers import PreTrainedTokenizerBase

from backends.base import Pair
from schemas.errors import ContextLengthError, SetupError

# Far above what text needs. It lets a huge text be refused without being tokenised.
MAX_CHARACTERS_PER_TOKEN = 100
# A request stops being tokenised soon after its first over-long document.
_DOCUMENTS_AT_ONCE = 64


class PairEncoder:
    """It never changes its tokenizer after construction, so any thread may use it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, context_length: int) -> None:
        if not tokenizer.is_fast:
            raise SetupError("a reranker needs a tokenizer of the `tokenizers` library")
        self._tokenizer: Tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        # A document's own "[SEP]" stays text.
        self._tokenizer.encode_special_tokens = True
        self._has_type_ids = "token_type_ids" in tokenizer.model_input_names
        self._context_length = context_length

    def encode(
        self,
        query: str,
        documents: Sequence[str],
        names: tuple[str, str] = ("query", "documents[{}]"),
    ) -> list[Pair]:
        """`names` is what an error calls the query, and a document by its index."""
        self._check_characters(query, names[0])
        (question,) = self._tokenise([query])
        self._join(question, Encoding(), names[:1])
        pairs: list[Pair] = []
        for start in range(0, len(documents), _DOCUMENTS_AT_ONCE):
            texts = documents[start : start + _DOCUMENTS_AT_ONCE]
            params = [names[1].replace("{}", str(start + offset)) for offset in range(len(texts))]
            for text, param in zip(texts, params, strict=True):
                self._check_characters(text, param)
            for document, param in zip(self._tokenise(texts), params, strict=True):
                pairs.append(self._join(question, document, (names[0], param)))
        return pairs

    def _tokenise(self, texts: Sequence[str]) -> list[Encoding]:
        encodings: list[Encoding] = self._tokenizer.encode_batch_fast(
            texts, add_special_tokens=False
        )
        return encodings

    def _join(self, query: Encoding, document: Encoding, params: Sequence[str]) -> Pair:
        joined = self._tokenizer.post_process(query, document)
        if (over := len(joined) - self._context_length) > 0:
            cause = (
                f"{len(joined)} tokens are needed for {' and '.join(params)}, which is {over} over"
            )
            raise ContextLengthError(cause, self._context_length, param=params[-1])
        return Pair(joined.ids, joined.type_ids if self._has_type_ids else None)

    def _check_characters(self, text: str, param: str) -> None:
        if len(text) > self._context_length * MAX_CHARACTERS_PER_TOKEN:
            cause = f"{param} has {len(text)} characters"
            raise ContextLengthError(cause, self._context_length, param=param)
