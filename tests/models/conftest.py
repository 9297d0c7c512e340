from functools import partial

import pytest

from covey.models import BLOCK_VARIABLE
from tests.emulator import Emulator
from tests.models.support import PATHS, ModelCaller


@pytest.fixture
def emulator():
    with Emulator() as emulator:
        yield emulator


@pytest.fixture
async def caller(emulator, tmp_path, monkeypatch):
    monkeypatch.delenv(BLOCK_VARIABLE, raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    caller = ModelCaller(emulator, tmp_path)
    yield caller
    for models in caller.opened:
        await models.aclose()


@pytest.fixture
def hosted(runtime, emulator, monkeypatch):
    """Makes runtimes whose providers are all the emulator."""
    monkeypatch.delenv(BLOCK_VARIABLE, raising=False)
    providers = {name: {"base_url": emulator.url + path} for name, path in PATHS.items()}
    env = {"AWS_REGION": "us-east-1", "ANTHROPIC_VERTEX_PROJECT_ID": "demo"}
    keys = {name: f"key-for-{name}" for name in PATHS}
    return partial(runtime, providers=providers, env=env, api_keys=keys)
