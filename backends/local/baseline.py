"""The yardstick for benchmarks: transformers' own `generate`, one request at a time."""

import time
from collections.abc import Mapping
from typing import Any

from transformers import AutoModelForCausalLM

from backends.checkpoint import load_tokenizer, loading, open_checkpoint
from backends.local import devices
from backends.local.weights import load_weights


class StockModel:
    """On the device, and in the dtype, that a server would pick."""

    def __init__(self, source: str) -> None:
        device = devices.choose_device("auto")
        with loading(source):
            checkpoint = open_checkpoint(source)
            dtype = devices.choose_dtype("auto", device, checkpoint.config.model_type)
            self._tokenizer = load_tokenizer(checkpoint.folder)
            self._model: Any = load_weights(
                AutoModelForCausalLM, checkpoint.fetch_weights(), device, dtype
            )
        self.seconds([{"role": "user", "content": "Warm up."}], 8, {})

    def seconds(
        self, messages: list[dict[str, str]], tokens: int, sampling: Mapping[str, float]
    ) -> float:
        """How long it takes to reply with that many tokens."""
        inputs: Any = self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "top_k": 0, **sampling}
        start = time.perf_counter()
        self._model.generate(**inputs.to(self._model.device), do_sample=True, **options).tolist()
        return time.perf_counter() - start
