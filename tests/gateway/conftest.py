import pytest

from backends.checkpoint import fetch_tokenizer, load_tokenizer
from tests.support.models import MINILM, SMOLLM
from tests.support.servers import launched


@pytest.fixture(scope="session")
def server():
    """The real server with real weights. float32, so that results compare with stock models."""
    with launched(SMOLLM, MINILM, "--dtype", "float32", "--max-model-len", "1024") as running:
        yield running


@pytest.fixture(scope="session")
def tokenizer():
    return load_tokenizer(fetch_tokenizer(SMOLLM))
