from covey.runtime.crashtest.resumes import crashtest
from covey.runtime.runtime import manager_of
from covey.testing import assert_durable


async def findings_in(runtime, run, deps=None):
    """What `assert_durable` would fail with."""
    return (await crashtest(await manager_of(runtime), await runtime.events(run), deps)).findings


async def assert_passes(runtime, outcome, status="completed", deps=None):
    """A note would mean that the test had left the record, and so had passed too easily."""
    assert outcome.status == status, outcome.error or outcome.approvals
    tested = await assert_durable(runtime, outcome.run, deps=deps)
    assert tested.notes == []
    assert tested.points > 0
