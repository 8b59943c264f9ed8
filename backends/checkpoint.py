"""Finding a checkpoint, in a folder or on the hub, and telling what kind of model it holds."""

import codecs
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    IncompleteSnapshotError,
    RepositoryNotFoundError,
)
from tqdm.auto import tqdm
from transformers import (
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
)

from backends.decision_layouts import is_for_decisions, is_renamed, with_stock_names
from schemas.errors import SetupError, first_line
from schemas.models import ModelKind

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt"]
# In order of preference. Repositories often hold the same weights in several formats.
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_target_positions")
_CONTEXT_WHEN_UNSTATED = 8192
# Calibration files hold a fingerprint, so these can't change.
_FINGERPRINT_SAMPLES, _FINGERPRINT_BYTES = 1024, 1024
_NO_GGUF = "GGUF files are not supported; use the model's safetensors checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    source: str
    """A hub id or a folder."""
    folder: Path
    config: PreTrainedConfig
    kind: ModelKind
    is_renamed: bool = False
    """Its files name remote classes, which we know to be transformers' own under other names."""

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
            folder = _fetch(self.source, [pattern], show_progress=not self._holds(pattern))
            if any(folder.glob(pattern)):
                return folder
        raise SetupError(f"it has no weights ({' or '.join(_WEIGHT_FILES)})")

    def fetch(self, *patterns: str) -> None:
        """Adds any files with such names to the folder."""
        _fetch(self.source, list(patterns))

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


def open_checkpoint(source: str) -> Checkpoint:
    """Reads the small files only, so that a model we can't serve costs no long download."""
    if "gguf" in source.lower() and not (Path(source) / "config.json").exists():
        raise SetupError(_NO_GGUF)
    folder = _fetch(source, _SMALL_FILES)
    if not (folder / "config.json").exists():
        raise SetupError(_NO_GGUF if any(folder.glob("*.gguf")) else "it has no config.json")
    for path in folder.glob("*config.json"):
        if path.read_bytes().startswith(codecs.BOM_UTF8):
            raise SetupError(f"{path.name} has a byte order mark, which transformers can't read")
    fields = json.loads((folder / "config.json").read_bytes())
    # MLX writes `quantization`; every other tool writes `quantization_config`.
    if scheme := fields.get("quantization_config") or fields.get("quantization"):
        method = scheme.get("quant_method", "unknown method")
        raise SetupError(f"quantised checkpoints ({method}) are not supported; use the original")
    if is_renamed(fields):
        config = AutoConfig.for_model(**with_stock_names(fields))
    else:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    kind = "decision model" if is_for_decisions(folder, config.model_type) else _kind(config)
    return Checkpoint(source, folder, config, kind, is_renamed(fields))


def load_tokenizer(folder: Path, *, is_renamed: bool = False) -> PreTrainedTokenizerBase:
    source: Any = Qwen2Tokenizer if is_renamed else AutoTokenizer
    tokenizer: PreTrainedTokenizerBase = source.from_pretrained(folder, trust_remote_code=False)
    # With no tokenizer files, transformers builds one that knows only its control tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise SetupError("it has no tokenizer files; name another source with --tokenizer")
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    return tokenizer


def fetch_tokenizer(source: str) -> Path:
    try:
        return _fetch(source, _SMALL_FILES)
    except SetupError as error:
        raise SetupError(f"tokenizer {source}: {error}") from error


def _fetch(source: str, patterns: list[str], *, show_progress: bool = False) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise SetupError("it is a file; name the folder that holds config.json")
    # The hub's own bar counts bytes only on a terminal, so a container's log would show nothing.
    bar = tqdm if show_progress else None
    # A `*` matches slashes too, and subfolders often hold the same files in other formats.
    subfolders = None if any("/" in pattern for pattern in patterns) else "*/*"
    try:
        folder = snapshot_download(
            source, allow_patterns=patterns, ignore_patterns=subfolders, tqdm_class=bar
        )
        return Path(folder)
    except IncompleteSnapshotError as error:
        # Offline. A cache that transformers filled lacks only files that it has no use for.
        return Path(error.snapshot_path)
    except GatedRepoError as error:
        raise SetupError("it is gated; accept its terms on the hub and set HF_TOKEN") from error
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise SetupError("there is no such folder, and no such public model on the hub") from error
    except OSError as error:
        raise SetupError(
            f"it is not a folder or a cached model, and the download failed: {first_line(error)}"
        ) from error


def _kind(config: PreTrainedConfig) -> ModelKind:
    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    architecture = (config.architectures or [causal_class or config.model_type])[0]
    if architecture.endswith("ForSequenceClassification"):
        if config.num_labels not in (1, 2):
            raise SetupError(f"it has {config.num_labels} labels, and a reranker has one or two")
        return "reranker"
    generates = architecture.endswith(("ForCausalLM", "ForConditionalGeneration"))
    is_decoder = (causal_class or _has_vision(config)) and not config.is_encoder_decoder
    if is_decoder and (generates or architecture == causal_class):
        return "language model"
    raise SetupError(f"{architecture} is neither a causal language model nor a cross-encoder")


def _has_vision(config: PreTrainedConfig) -> bool:
    is_text_only = (config.architectures or [""])[0].endswith("ForCausalLM")
    is_known = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return is_known and not is_text_only and getattr(config, "vision_config", None) is not None
