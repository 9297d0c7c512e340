import pytest

from tests.support.shop import Shop


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def runtime(runtime):
    return runtime()
