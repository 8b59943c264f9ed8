"""Finding a checkpoint, in a folder or on the hub, and telling what kind of model it holds."""

import codecs
import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    Qwen2Tokenizer,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    MODEL_MAPPING_NAMES,
)

from backends.decision_layouts import is_for_decisions, is_renamed, with_stock_names
from backends.hub import fetch
from backends.sentence_modules import NO_CHAIN, Chain, read_chain
from schemas.errors import SetupError, first_line
from schemas.models import ModelKind

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt"]
# In order of preference. Repositories often hold the same weights in several formats.
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_target_positions")
_CONTEXT_WHEN_UNSTATED = 8192
# Calibration files hold a fingerprint, so these can't change.
_FINGERPRINT_SAMPLES, _FINGERPRINT_BYTES = 1024, 1024
_NEEDS_TRUST = "which runs only with --trust-remote-code"
_NO_GGUF = "GGUF files are not supported; use the model's safetensors checkpoint"


@dataclass(frozen=True)
class KalmSettings:
    query_max_length: int = 512
    document_max_length: int = 1024
    encoder_chunk_size: int | None = 4
    system_instruction: str | None = None


@dataclass(frozen=True)
class Checkpoint:
    source: str
    """A hub id or a folder."""
    folder: Path
    config: PreTrainedConfig
    kind: ModelKind
    is_renamed: bool = False
    """Its files name remote classes, which we know to be transformers' own under other names."""
    chain: Chain = NO_CHAIN
    kalm: KalmSettings | None = None
    guesses_prompt: bool = False
    """None of its files gives a prompt, but its name or `as_reranker` suggests Qwen3-Reranker's."""
    trusts_code: bool = False
    """Its own Python files may run."""

    def remote_class(self, auto_class: str) -> str | None:
        names: Mapping[str, str] = getattr(self.config, "auto_map", None) or {}
        return names.get(auto_class)

    @property
    def answers_in_words(self) -> bool:
        """Whether a reranker's margin is that of one token over another."""
        if self.chain.modules:
            return self.chain.find("LogitScore") is not None
        return _kind(self.config) == "language model"

    @property
    def stated_length(self) -> int | None:
        """The longest input that a reranker's or an embedding model's authors give it."""
        path = self.folder / "tokenizer_config.json"
        tokenizer = json.loads(path.read_bytes()) if path.exists() else {}
        stated = self.chain.reading.max_length or tokenizer.get("model_max_length")
        return stated and int(stated)

    @property
    def is_t5(self) -> bool:
        """sentence-transformers pools its encoder's states, and saves no decoder."""
        return self.config.model_type in ("t5", "mt5", "umt5")

    @property
    def has_vision(self) -> bool:
        return _has_vision(self.config)

    @property
    def vocabulary_size(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    @property
    def context_length(self) -> int:
        config = self.config.get_text_config().get_text_config()  # A decision model's is nested.
        stated = (getattr(config, key, None) or 0 for key in _CONTEXT_KEYS)
        return next((length for length in stated if length > 0), _CONTEXT_WHEN_UNSTATED)

    def generation_config(self) -> GenerationConfig:
        if (self.folder / "generation_config.json").exists():
            return GenerationConfig.from_pretrained(self.folder)
        return GenerationConfig.from_model_config(self.config)

    def fetch_weights(self) -> Path:
        for pattern in _WEIGHT_FILES:
            folder = fetch(self.source, [pattern], show_progress=not self._holds(pattern))
            if any(folder.glob(pattern)):
                return folder
        raise SetupError(f"it has no weights ({' or '.join(_WEIGHT_FILES)})")

    def fetch(self, *patterns: str) -> None:
        """Adds any files with such names to the folder."""
        fetch(self.source, list(patterns))

    def fingerprint(self) -> str:
        """Tells fetched weights from any others, a fine-tune's too, without reading them whole."""
        digest = hashlib.sha256()
        kinds = (sorted(self.folder.glob(pattern)) for pattern in ("*.safetensors", "*.bin"))
        for path in next(filter(None, kinds)):
            size = path.stat().st_size
            with path.open("rb") as file:
                for sample in range(_FINGERPRINT_SAMPLES):
                    file.seek(size * sample // _FINGERPRINT_SAMPLES)
                    digest.update(file.read(_FINGERPRINT_BYTES))
        return digest.hexdigest()[:32]

    def _holds(self, pattern: str) -> bool:
        """Whether all the shards are here. Their names end in `-of-<count>`."""
        stems = [path.stem for path in self.folder.glob(pattern)]
        counts = (stem.partition("-of-")[2] for stem in stems)
        return any(not count.isdecimal() or int(count) <= len(stems) for count in counts)


@contextmanager
def loading(source: str) -> Iterator[None]:
    """Turns a failure into one line. A broken checkpoint can make a library raise anything."""
    try:
        yield
    except Exception as error:
        raise SetupError(f"Can't load {source}: {first_line(error)}") from error


def open_checkpoint(
    source: str, *, as_reranker: bool = False, trusts_code: bool = False, runs: bool = True
) -> Checkpoint:
    """Reads the small files only, so that a model we can't serve costs no long download.

    Unless it `runs` here, it may be quantised, or of a type that transformers doesn't know.
    """
    checkpoint = replace(_read_checkpoint(source, runs, trusts_code), trusts_code=trusts_code)
    is_qwen = checkpoint.config.model_type == "qwen3"
    # Qwen3-Reranker's first release differs from a chat model only in its weights and its name.
    name = Path(source).resolve().name.lower()
    is_named = is_qwen and "rerank" in name and checkpoint.chain is NO_CHAIN
    if checkpoint.kind == "language model" and (as_reranker or is_named):
        checkpoint = replace(checkpoint, kind="reranker", guesses_prompt=True)
    elif checkpoint.kind == "reranker" and is_qwen and checkpoint.chain is NO_CHAIN:
        checkpoint = replace(checkpoint, guesses_prompt=as_reranker or is_named)
    if as_reranker and checkpoint.kind != "reranker":
        raise SetupError(
            f"as_reranker can't make a reranker of this {checkpoint.kind}. If it is meant for "
            "another model, set it in that model's [[models]] table"
        )
    if runs and checkpoint.kind in ("reranker", "embedding model") and not checkpoint.kalm:
        _check_remote_class(checkpoint)
        _check_encoder(checkpoint)
    return checkpoint


def _read_checkpoint(source: str, runs: bool, trusts_code: bool) -> Checkpoint:
    if "gguf" in source.lower() and not (Path(source) / "config.json").exists():
        raise SetupError(_NO_GGUF)
    folder = _fetch_small_files(source, trusts_code)
    if not (folder / "config.json").exists():
        raise SetupError(_NO_GGUF if any(folder.glob("*.gguf")) else "it has no config.json")
    for path in folder.glob("*config.json"):
        if path.read_bytes().startswith(codecs.BOM_UTF8):
            raise SetupError(f"{path.name} has a byte order mark, which transformers can't read")
    fields = json.loads((folder / "config.json").read_bytes())
    # MLX writes `quantization`; every other tool writes `quantization_config`.
    if runs and (scheme := fields.get("quantization_config") or fields.get("quantization")):
        method = scheme.get("quant_method", "unknown method")
        raise SetupError(f"quantised checkpoints ({method}) are not supported; use the original")
    is_unknown = not is_renamed(fields) and fields.get("model_type") not in CONFIG_MAPPING
    if is_unknown and not runs:
        config = PreTrainedConfig(**fields.get("text_config", fields))
        return Checkpoint(source, folder, config, "language model")
    if is_unknown and "auto_map" in fields and not trusts_code:
        raise SetupError(f"only its own code defines it, {_NEEDS_TRUST}")
    if is_renamed(fields):
        config = AutoConfig.for_model(**with_stock_names(fields))
    else:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trusts_code)
    if is_for_decisions(folder, config.model_type):
        return Checkpoint(source, folder, config, "decision model", is_renamed(fields))
    if (path := folder / "kalm_cross_encoder_config.json").exists():
        given = json.loads(path.read_bytes())
        kalm = KalmSettings(**{name: given[name] for name in given.keys() & vars(KalmSettings())})
        return Checkpoint(source, folder, config, "reranker", kalm=kalm)
    chain = read_chain(folder, partial(fetch, source))
    return Checkpoint(source, folder, config, chain.kind or _kind(config), chain=chain)


def load_tokenizer(
    folder: Path, *, is_renamed: bool = False, trusts_code: bool = False
) -> PreTrainedTokenizerBase:
    source: Any = Qwen2Tokenizer if is_renamed else AutoTokenizer
    tokenizer: PreTrainedTokenizerBase = source.from_pretrained(
        folder, trust_remote_code=trusts_code
    )
    # With no tokenizer files, transformers builds one that knows only its control tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise SetupError("it has no tokenizer files; name another source with --tokenizer")
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    return tokenizer


def fetch_tokenizer(source: str, *, trusts_code: bool = False) -> Path:
    try:
        return _fetch_small_files(source, trusts_code)
    except SetupError as error:
        raise SetupError(f"tokenizer {source}: {error}") from error


def _fetch_small_files(source: str, trusts_code: bool) -> Path:
    return fetch(source, [*_SMALL_FILES, "*.py"] if trusts_code else _SMALL_FILES)


def _check_remote_class(checkpoint: Checkpoint) -> None:
    """In place of a remote class, the stock one may load the same weights to other effect."""
    names: Mapping[str, object]
    if checkpoint.answers_in_words:
        auto_class, names = "AutoModelForCausalLM", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    elif checkpoint.chain.modules:
        auto_class, names = "AutoModel", MODEL_MAPPING_NAMES
    else:
        auto_class = "AutoModelForSequenceClassification"
        names = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    if not checkpoint.trusts_code and (remote := checkpoint.remote_class(auto_class)):
        stock = names.get(checkpoint.config.model_type)
        if remote.rpartition(".")[2] != stock:
            raise SetupError(f"its auto_map names the remote class {remote}, {_NEEDS_TRUST}")
        logger.warning("Using transformers' own %s in place of the remote %s", stock, remote)


def _check_encoder(checkpoint: Checkpoint) -> None:
    """sentence-transformers runs BART whole, and only the encoder of most other such models."""
    model_type = checkpoint.config.model_type
    has_decoder = model_type in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    is_known = checkpoint.is_t5 or model_type in ("bart", "mbart")
    if checkpoint.chain.find("Pooling") and has_decoder and not is_known:
        raise SetupError(f"pooling an encoder-decoder of the type {model_type} is not supported")


def _kind(config: PreTrainedConfig) -> ModelKind:
    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    architecture = (config.architectures or [causal_class or config.model_type])[0]
    if architecture.endswith("ForSequenceClassification"):
        if config.num_labels not in (1, 2):
            raise SetupError(f"it has {config.num_labels} labels, and a reranker has one or two")
        return "reranker"
    generates = architecture.endswith(("ForCausalLM", "ForConditionalGeneration"))
    is_remote = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    is_decoder = (
        causal_class or is_remote or _has_vision(config)
    ) and not config.is_encoder_decoder
    if is_decoder and (generates or architecture == causal_class):
        return "language model"
    raise SetupError(
        f"{architecture} is neither a causal language model nor a cross-encoder, and has no "
        "modules.json to say how to pool it"
    )


def _has_vision(config: PreTrainedConfig) -> bool:
    is_text_only = (config.architectures or [""])[0].endswith("ForCausalLM")
    is_known = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return is_known and not is_text_only and getattr(config, "vision_config", None) is not None
