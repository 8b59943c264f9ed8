"""Checks the engine against the stock model on a GPU, and times it beside transformers.

python -m benchmarks.gpu [--shape qwen3-0.6b qwen3-8b]

The weights are random, so it needs no network, and it imports no HTTP stack.
"""

import argparse
import asyncio
import gc
import logging
import random
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel, Qwen3Config

from backends.base import Generation, Sampling, Token
from backends.local import devices, parity
from backends.local.engine import LanguageEngine
from backends.local.engines import language_engines
from backends.local.jobs import Decoding
from backends.local.runners.fused import FusedRunner
from backends.local.worker import Mailbox
from schemas.config import ModelOptions
from schemas.errors import LogitgateError

_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_FIELDS += ("num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings")
SHAPES = {
    "qwen3-0.6b": (1024, 3072, 28, 16, 8, 128, 151_936, True),
    "qwen3-8b": (4096, 12288, 36, 32, 8, 128, 151_936, False),
    "tiny": (64, 96, 2, 4, 2, 16, 2000, True),
}
CLIENTS, CONTEXT, PARITY_LENGTHS = (1, 64), 4096, (5, 40, 700)

Prompts = Sequence[list[int]]


def random_model(shape: str, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    torch.manual_seed(0)
    config = Qwen3Config(**dict(zip(_FIELDS, SHAPES[shape], strict=True)), eos_token_id=None)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)


def prompts(lengths: Sequence[int]) -> Prompts:
    return [random.choices(range(2000), k=length) for length in lengths]


def replies(
    engine: LanguageEngine, given: Prompts, tokens: int, alternatives: int | None = None
) -> list[list[Token]]:
    async def run() -> list[list[Token]]:
        settings = {"sampling": Sampling(temperature=0), "alternatives": alternatives}
        written: dict[Mailbox, list[Token]] = {Mailbox(): [] for _ in given}
        for prompt, mailbox in zip(given, written, strict=True):
            engine.add(Decoding(Generation(prompt, tokens, **settings), mailbox))
        while engine.busy:
            for mailbox, chunk in engine.step():
                if isinstance(chunk, LogitgateError):
                    raise chunk
                written[mailbox] += chunk.tokens
        return list(written.values())

    return asyncio.run(run())


def check_parity(engine: LanguageEngine, stock: PreTrainedModel) -> float:
    """The mean error in the best 20 log-probabilities, over a long prefill and batched decoding."""
    given, errors = prompts(PARITY_LENGTHS), []
    for prompt, reply in zip(given, replies(engine, given, 8, alternatives=20), strict=True):
        ids = torch.tensor([prompt + [token.id for token in reply[:-1]]], device=stock.device)
        logits = stock(ids, logits_to_keep=len(reply)).logits[0].float().cpu()
        table = torch.tensor([token.alternatives for token in reply], dtype=torch.float64)
        actual, expected = table[..., 1], logits.log_softmax(-1).gather(1, table[..., 0].long())
        parity.require_close(actual, expected, stock.dtype, least_spread=logits.std().item())
        errors.append((actual - expected).abs().mean().item())
    return max(errors)


def stock_generate(model: PreTrainedModel, given: Prompts, tokens: int) -> None:
    ids = torch.tensor(given, device=model.device)
    model.generate(ids, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False).tolist()


def stock_batching(model: PreTrainedModel, given: Prompts, tokens: int) -> None:
    config = GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1)
    outputs = model.generate_batch(list(given), config, persistent_manager=True)
    if sum(len(each.generated_tokens) for each in outputs.values()) != len(given) * tokens:
        raise RuntimeError("it wrote too few tokens")


def rate(run: Callable[[Prompts, int], object], clients: int, tokens: int) -> float:
    """Tokens a second, with prompts as long as the replies. The first of two runs warms up."""
    for _ in range(2):
        start = time.perf_counter()
        run(prompts([tokens] * clients), tokens)
    return clients * tokens / (time.perf_counter() - start)


def bandwidth(device: torch.device) -> float:
    """Bytes a second that a reduction reads, which is a little under the data sheet's figure."""
    numbers, best = torch.ones(2**28 if device.type == "cuda" else 2**24, device=device), 0.0
    for _ in range(5):
        start = time.perf_counter()
        [numbers.sum() for _ in range(10)][-1].item()
        best = max(best, 10 * numbers.nbytes / (time.perf_counter() - start))
    return best


def waits_a_step(engine: LanguageEngine, steps: int = 16) -> float:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        replies(engine, prompts([1] * 8), steps)
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(each.message) for each in caught) / steps


def measure(shape: str, device: torch.device, dtype: torch.dtype, tokens: int) -> None:
    load = partial(random_model, shape, device, dtype)
    # Random weights soon repeat themselves, which drafts would turn into an unearned gain.
    options = ModelOptions(prompt_lookup=False, cache_tokens=max(CLIENTS) * 2 * tokens + CONTEXT)
    engine, _ = language_engines(load, device, CONTEXT, options, ())
    runner, stock = engine.runner, load()
    if not isinstance(runner, FusedRunner) or (device.type == "cuda" and not runner.graphs):
        sys.exit(f"{shape}: the fast path failed its check at load; the log above says why")
    print(f"\n{shape}: log-probabilities are within {check_parity(engine, stock):.1e} of stock")
    if device.type == "cuda":
        print(f"A decode step waits for the GPU {waits_a_step(engine):.1f} times")
    # A step reads every weight but the table of embeddings, unless that is also the head.
    read = sum(each.nbytes for each in (*stock.model.layers.parameters(), stock.lm_head.weight))
    limit = bandwidth(device) / read
    ours = {clients: rate(partial(replies, engine), clients, tokens) for clients in CLIENTS}
    print(f"One client is at {ours[1] / limit:.0%} of the bandwidth limit, {limit:,.0f} tokens/s")
    for clients in CLIENTS:
        print(f"{clients:2} clients, logitgate: {ours[clients]:,.0f} tokens/s")
    for name, run in (("generate", stock_generate), ("continuous batching", stock_batching)):
        with parity.attempt(f"transformers' {name} failed"):
            for clients in CLIENTS:
                theirs = rate(partial(run, stock), clients, tokens)
                # Its manager is sized for the first batch that it sees.
                stock.destroy_cached_continuous_batching_manager()
                ratio = ours[clients] / theirs
                print(f"{clients:2} clients, {name}: {theirs:,.0f} tokens/s; ours is {ratio:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=["qwen3-0.6b", "qwen3-8b"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16"])
    parser.add_argument("--tokens", type=int, default=128, help="in each prompt and each reply")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    try:
        device = devices.choose_device(options.device)
    except LogitgateError as error:
        sys.exit(str(error))
    devices.prepare_thread(device)
    for shape in options.shape:
        measure(shape, device, devices.choose_dtype(options.dtype, device), options.tokens)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
