"""Models of real shapes with random weights, so that nothing is downloaded."""

import random
import re
import string
from functools import cache, partial

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3Config

from backends.local.caches import Unstarted, start_models
from backends.local.engines import CausalModel
from backends.local.language import LocalLanguageModel
from backends.local.loading import LocalLoader
from backends.vocabulary import Vocabulary
from schemas.config import ModelOptions

_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_FIELDS += ("num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings")
SHAPES = {
    "qwen3-0.6b": (1024, 3072, 28, 16, 8, 128, 151_936, True),
    "qwen3-8b": (4096, 12288, 36, 32, 8, 128, 151_936, False),
    "tiny": (64, 96, 2, 4, 2, 16, 2000, True),
}
CONTEXT = 40_960
END = 256
_PIECES = ('{"', '":', ' "', '",', '"}', "person", "object", "place", "days", "_ago", "mood")
_PIECES += ("finished", "positive", "neutral", "negative", " true", " false", "ing")


def config_of(shape: str) -> Qwen3Config:
    fields = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    return Qwen3Config(**fields, max_position_embeddings=CONTEXT, eos_token_id=None)


def random_model(shape: str, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    """The same weights at every call."""
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config_of(shape), dtype=dtype)
    return model.eval().requires_grad_(False)


@cache
def vocabulary_of(size: int) -> Vocabulary:
    """Bytes, an end token, pieces of JSON, and random words of about a real token's length."""
    letters = random.Random(0)
    spellings = dict.fromkeys([*(bytes([byte]) for byte in range(256)), b"<end>"])
    spellings |= dict.fromkeys(map(str.encode, _PIECES))
    while len(spellings) < size:
        word = "".join(letters.choices(string.ascii_lowercase, k=letters.randint(3, 9)))
        spellings[(letters.choice(("", " ")) + word).encode()] = None
    ids = {text: token for token, text in enumerate(spellings)}
    pattern = re.compile("|".join([*map(re.escape, _PIECES), "."]).encode(), re.DOTALL)

    def encode(text: str) -> list[int]:
        return [ids[piece] for piece in pattern.findall(text.encode())]

    return Vocabulary(tuple(spellings), frozenset({END}), frozenset({END}), encode)


def start_backend(
    loader: LocalLoader, shape: str, dtype: torch.dtype, options: ModelOptions
) -> LocalLanguageModel:
    """What the loader makes of a checkpoint, but with weights that are made on the device."""
    worker, vocabulary = loader.worker(options.device), vocabulary_of(config_of(shape).vocab_size)
    load = partial(random_model, shape, worker.device, dtype)
    model = worker.call(lambda: CausalModel(load, CONTEXT, ()))
    backend = LocalLanguageModel(worker, vocabulary, loader.sandbox, CONTEXT)
    start_models(worker, [Unstarted(shape, backend, model, options)])
    return backend
