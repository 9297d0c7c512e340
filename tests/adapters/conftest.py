import pytest

from tests.emulator import Emulator

pytest.register_assert_rewrite("covey.testing.conformance", "tests.adapters.support")

# Each of these needs packages of its own. `.ci/frameworks` runs them.
collect_ignore = ["envs"]


@pytest.fixture
def emulator():
    with Emulator() as emulator:
        yield emulator
