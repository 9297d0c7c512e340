"""Which queued runs a worker tells the scheduler of, should their submitter have died."""

import pytest

from covey.journal.outbox import NOTIFY_SECONDS
from covey.runtime.runtime import config_of

pytestmark = pytest.mark.both_stores


async def test_a_notification_covers_only_the_runs_that_were_queued_before_it(runtime, clock):
    async def asks(task, ctx):
        await ctx.approve("Go on?")

    async def queue(run):
        lease = await store.claim(run)
        await store.outbox.hand_over(run, lease.token, yes=False)
        store.release(lease)

    made = runtime(asks, clock=clock)
    store = config_of(made).store
    for run in ("once", "twice"):
        await made.run("asks", id=run)
        await queue(run)
    notified_at = clock.now()
    clock.skip(1)
    await queue("twice")

    await store.outbox.mark_notified(["once", "twice"], notified_at)

    clock.skip(NOTIFY_SECONDS)
    assert await store.outbox.overdue() == ["twice"]
