"""The yardstick: transformers' continuous batching, on the same weights.

It has no grammars and scores no options. It gets the same prompts, and writes as many tokens as our
engine did, with no constraint.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from benchmarks.gpu.workloads import TEMPERATURE, TOP_P

Wave = Callable[[list[list[int]], list[int]], None]
"""Takes prompts and the lengths of their replies."""

MODES = {"default": {}, "graphs": {"use_cuda_graph": True, "use_async_batching": True}}
_MOST_SECONDS = 15


@contextmanager
def continuous_batching(model: PreTrainedModel, mode: str) -> Iterator[Wave]:
    sampling = GenerationConfig(
        do_sample=True, temperature=TEMPERATURE, top_p=TOP_P, top_k=0, eos_token_id=-1
    )
    # Its masks grow with the cache, so a larger one than these workloads need would only slow it.
    config = ContinuousBatchingConfig(num_blocks=320, max_requests_per_batch=256, **MODES[mode])
    with model.continuous_batching_context_manager(
        sampling, timeout=5, continuous_batching_config=config, warmup=False
    ) as manager:

        def wave(prompts: list[list[int]], lengths: list[int]) -> None:
            end, requests = time.monotonic() + _MOST_SECONDS, zip(prompts, lengths, strict=True)
            waiting = {manager.add_request(ids, max_new_tokens=n): n for ids, n in requests}
            while waiting:
                if time.monotonic() > end or not manager.is_running():
                    for request in waiting:
                        manager.cancel_request(request)
                    raise TimeoutError(f"it did not finish in {_MOST_SECONDS} s")
                result = manager.get_result(timeout=1)
                if not (result and result.is_finished() and result.request_id in waiting):
                    continue
                if len(result.generated_tokens) != waiting.pop(result.request_id):
                    raise RuntimeError(result.error or "it wrote too few tokens")

        yield wave
