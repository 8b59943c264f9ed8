import asyncio
import random

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from backends.base import Pair
from backends.checkpoint import open_checkpoint
from backends.local.attention import NotFlatError
from backends.local.batching import BatchBackend, BatchEngine
from backends.local.encoder_selection import choose_encoder
from backends.local.encoders import FlatEncoder
from backends.local.pooling import Pooling
from schemas.config import ModelOptions
from schemas.errors import BackendError
from tests.support.engines import paused
from tests.support.models import save_tiny

SPECIAL_IDS = {"pad_token_id": 1, "bos_token_id": 0, "cls_token_id": 0, "sep_token_id": 2}


@pytest.mark.parametrize(
    ("family", "changes", "is_flat"),
    [
        ("bert", {}, True),
        ("bert", {"num_labels": 2}, True),
        ("xlm-roberta", {}, True),
        ("electra", {}, True),
        ("modernbert", {"local_attention": 16}, True),
        ("modernbert", {"local_attention": 300, "classifier_pooling": "mean"}, True),
        (
            "deberta-v2",
            {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"]},
            False,
        ),
        ("distilbert", {}, False),
    ],
)
async def test_margins_equal_the_stock_model(loader, tmp_path, caplog, family, changes, is_flat):
    caplog.set_level("INFO")
    auto_class = AutoModelForSequenceClassification
    folder = save_tiny(tmp_path, family, auto_class, **{"num_labels": 1} | SPECIAL_IDS | changes)
    options = ModelOptions(device="cpu", dtype="float32")
    backend = loader.cross_encoder(open_checkpoint(folder), options)
    assert ("Padding" not in caplog.text, "at a time" in caplog.text) == (is_flat, False)

    source = random.Random(0)
    pairs = [
        Pair(source.choices(range(3, 250), k=length), [0] * 2 + [1] * (length - 2))
        if family == "bert"
        else Pair(source.choices(range(3, 250), k=length), None)
        for length in (3, backend.context_length, 40, 44, 200, 480, 7)
    ]
    stock = auto_class.from_pretrained(folder).requires_grad_(False)
    expected = []
    for pair in pairs:
        types = {"token_type_ids": torch.tensor([pair.type_ids])} if pair.type_ids else {}
        logits = stock(torch.tensor([pair.ids]), **types).logits[0].tolist()
        expected.append(logits[0] if len(logits) == 1 else logits[1] - logits[0])
    assert await backend.run(pairs) == pytest.approx(expected, abs=1e-4)


LAST_TOKEN = Pooling(["lasttoken"], torch.nn.Identity())


def test_causal_attention_is_never_flat(tmp_path):
    model = AutoModel.from_pretrained(save_tiny(tmp_path, "qwen3", AutoModel))
    with pytest.raises(NotFlatError, match="causal"):
        FlatEncoder(model, LAST_TOKEN)


@pytest.mark.parametrize("is_causal", [True, False])
def test_a_fault_smaller_than_bfloat16s_rounding_is_found(loader, tmp_path, monkeypatch, is_causal):
    """With small weights, attending both ways moves the last token's state only a little."""
    folder = save_tiny(tmp_path, "qwen3", AutoModel, initializer_range=0.005, is_causal=is_causal)
    monkeypatch.setattr("backends.local.encoders._is_causal", lambda _: False, raising=False)

    def load():
        return AutoModel.from_pretrained(folder, dtype=torch.bfloat16)

    encode, _ = loader.worker("cpu").call(lambda: choose_encoder(load, LAST_TOKEN, 512))
    assert isinstance(encode, FlatEncoder) != is_causal


@pytest.mark.parametrize(("family", "is_flat"), [("modernbert", True), ("deberta-v2", False)])
def test_bfloat16_keeps_the_fast_paths(loader, tmp_path, caplog, family, is_flat):
    caplog.set_level("INFO")
    changes = {"num_labels": 1, "initializer_range": 0.1} | SPECIAL_IDS
    folder = save_tiny(tmp_path, family, AutoModelForSequenceClassification, **changes)
    loader.cross_encoder(open_checkpoint(folder), ModelOptions(device="cpu", dtype="bfloat16"))
    assert ("Padding" not in caplog.text, "at a time" in caplog.text) == (is_flat, False)


def pairs_of(first, count):
    return [Pair([first + index] * 10, None) for index in range(count)]


async def test_requests_share_batches_within_the_token_budget(loader):
    batches = []

    def classify(pairs):
        batches.append([pair.ids[0] for pair in pairs])
        return batches[-1]

    backend = BatchBackend(
        BatchEngine(classify, lambda pair: len(pair.ids), 45), loader.worker("cpu"), 512
    )
    async with paused(loader):
        large = asyncio.create_task(backend.run(pairs_of(0, 7)))
        small = asyncio.create_task(backend.run(pairs_of(100, 2)))
    assert (await large, await small) == (list(range(7)), [100, 101])
    assert batches == [[0, 100, 1, 101], [2, 3, 4, 5], [6]]


async def test_a_failed_pass_fails_only_its_requests(loader):
    def classify(pairs):
        return [2 // pair.ids[0] for pair in pairs]

    backend = BatchBackend(
        BatchEngine(classify, lambda pair: len(pair.ids), 45), loader.worker("cpu"), 512
    )
    with pytest.raises(BackendError):
        await backend.run(pairs_of(0, 20))
    assert await backend.run(pairs_of(1, 2)) == [2, 1]
