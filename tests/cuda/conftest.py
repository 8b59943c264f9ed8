"""These tests use the machine's GPU, or a pretend one if it has none. They need no network."""

import importlib

import pytest
import torch

from backends.local.loading import LocalLoader

IS_REAL = torch.cuda.is_available()


@pytest.fixture(scope="package")
def pretend():
    """The pretend GPU, or None."""
    pytest.importorskip("triton")
    if IS_REAL:
        yield None
    else:
        with importlib.import_module("tests.cuda.pretend").installed() as gpu:
            yield gpu


@pytest.fixture(scope="package")
def gpu_loader(pretend, loader):
    return LocalLoader(loader.sandbox)


@pytest.fixture(scope="package")
def worker(gpu_loader):
    return gpu_loader.worker("cuda")
