import pytest

pytest.register_assert_rewrite("tests.workflows.desk")


@pytest.fixture
async def desk(tmp_path):
    from tests.workflows.desk import Desk

    desk = Desk(tmp_path)
    yield desk
    for runtime in desk.runtimes:
        await runtime.aclose()
