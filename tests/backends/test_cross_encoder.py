import asyncio
import random

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from backends.base import Pair
from backends.checkpoint import open_checkpoint
from backends.local.batching import BatchBackend, BatchEngine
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
