"""What the hardware can do at best, as measured, and what a model asks of it."""

import time
from collections.abc import Callable

import torch
from transformers import Qwen3Config


def _best_rate(work: Callable[[], torch.Tensor], amount: int) -> float:
    best = 0.0
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(9):
            work()
        work().flatten()[0].item()
        best = max(best, 10 * amount / (time.perf_counter() - start))
    return best


def bandwidth(device: torch.device) -> float:
    """Bytes a second that a reduction reads, which is a little under the data sheet's figure."""
    numbers = torch.ones(2**29 if device.type == "cuda" else 2**24, device=device)
    return _best_rate(numbers.sum, numbers.nbytes)


def arithmetic(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in a product of large random matrices."""
    size = 8192 if device.type == "cuda" else 512
    one, other = torch.randn(2, size, size, device=device, dtype=dtype)
    return _best_rate(lambda: one @ other.T, 2 * size**3)


def _layer_weights(config: Qwen3Config) -> int:
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads)
    return config.hidden_size * (heads * config.head_dim + 3 * config.intermediate_size)


def step_bytes(config: Qwen3Config, dtype: torch.dtype) -> int:
    """A decode step reads every layer and the head."""
    head = config.vocab_size * config.hidden_size
    return (config.num_hidden_layers * _layer_weights(config) + head) * dtype.itemsize


def prefill_operations(config: Qwen3Config, length: int) -> int:
    """For each token of a prompt of that length. The last layer only makes keys and values."""
    attention = 2 * length * config.num_attention_heads * config.head_dim
    return (config.num_hidden_layers - 1) * (2 * _layer_weights(config) + attention)
