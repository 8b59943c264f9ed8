"""The real models that tests download, and tiny random ones of real architectures."""

import re
from importlib.metadata import distribution

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from backends.checkpoint import open_checkpoint
from backends.vocabulary import Vocabulary
from schemas.config import ModelOptions

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "cross-encoder/ms-marco-MiniLM-L6-v2"

VOCABULARY_SIZE = 260
END = 256

# Large initial weights, so that attention is far from uniform and a fault in it shows.
SHAPE = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.3,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 24,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}
FAMILIES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1},
    "qwen3": {"attention_bias": True},
    "mistral": {"sliding_window": 16},
    "gemma2": {
        "sliding_window": 16,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 4,
    },
    "gpt2": {},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.5},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gpt_oss": {"sliding_window": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {
        "attention_chunk_size": 16,
        "intermediate_size_mlp": 48,
        "num_local_experts": 2,
    },
    "bloom": {},
    "mamba": {"state_size": 4},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 24},
}


def save_tiny(folder, family, auto_class=AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **(SHAPE | FAMILIES.get(family, {}) | changes))
    model = auto_class.from_config(config)
    if family in ("llama", "mistral", "qwen2", "qwen3", "bert", "xlm-roberta", "electra"):
        # Norms start at 1 and biases at 0, where a fused layer that dropped one would pass.
        for weight in model.parameters():
            weight.data += config.initializer_range * torch.randn_like(weight) * (weight.dim() == 1)
    model.save_pretrained(folder)
    return str(folder)


def real_template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def byte_vocabulary(size=VOCABULARY_SIZE):
    spellings = [bytes([byte]) for byte in range(256)] + [b"<end>", b"yes", b" please", b"not"]
    spellings += [b""] * (size - len(spellings))
    return Vocabulary(tuple(spellings), frozenset({END}), frozenset({END}), _encode)


def _encode(text):
    words = {b"yes": 257, b" please": 258, b"not": 259}
    pieces = re.findall(b"yes| please|not|.", text.encode(), re.DOTALL)
    return [words.get(piece, piece[0]) for piece in pieces]


def load_backend(loader, source, **options):
    checkpoint = open_checkpoint(source)
    options = ModelOptions(**{"device": "cpu", "dtype": "float32", "cache_tokens": 8192} | options)
    return loader.language_model(checkpoint, byte_vocabulary(checkpoint.vocabulary_size), options)


def load_stock(source):
    return AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    ).requires_grad_(False)
