import os

import pytest
from hypothesis import settings

from backends.local.loading import LocalLoader
from backends.sandbox import Sandbox

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def loader():
    return LocalLoader(Sandbox())


@pytest.fixture(autouse=True)
def _no_settings_from_the_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("LOGITGATE_")]:
        monkeypatch.delenv(name)
