"""The yardstick for benchmarks: transformers' own `generate`, one request at a time."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import AutoModelForCausalLM

from backends.checkpoint import load_tokenizer, loading, open_checkpoint
from backends.local import devices
from backends.local.loading import load_weights


def time_stock_generate(
    source: str,
    conversations: Sequence[list[dict[str, str]]],
    tokens: int,
    sampling: Mapping[str, float],
) -> list[float]:
    """Tokens a second for each conversation, on the device and dtype that a server would pick."""
    device = devices.choose_device("auto")
    dtype = devices.choose_dtype("auto", device)
    with loading(source):
        checkpoint = open_checkpoint(source)
        tokenizer = load_tokenizer(checkpoint.folder)
        model: Any = load_weights(AutoModelForCausalLM, checkpoint.fetch_weights(), device, dtype)

    def rate(messages: list[dict[str, str]], count: int) -> float:
        inputs: Any = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        start = time.perf_counter()
        model.generate(**inputs.to(device), do_sample=True, top_k=0, **lengths, **sampling).tolist()
        return count / (time.perf_counter() - start)

    rate(conversations[0], 8)
    return [rate(messages, tokens) for messages in conversations]
