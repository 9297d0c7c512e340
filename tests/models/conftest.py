import pytest

from covey.models import BLOCK_VARIABLE
from tests.emulator import Emulator
from tests.models.support import ModelCaller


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
