"""Which queued runs a worker tells the scheduler of, should their submitter have died."""

import asyncio

import pytest

import covey
from covey.journal.outbox import NOTIFY_SECONDS
from covey.journal.writer import batch_of
from covey.runtime.runtime import config_of
from covey.types import events as ev
from tests.support.servers import sql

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


def create(store, id, prompt):
    task = {"prompt": prompt}
    started = ev.RunStarted(run=id, seq=1, at=1.0, agent="a", task=task, terms=ev.Terms())
    return store.outbox.create(batch_of([started]), served=False, yes=False)


async def test_creating_runs_together_refuses_only_duplicate_ids(runtime):
    made, ids = runtime(), [f"row-{n}" for n in range(250)]  # More than one INSERT takes.
    store = config_of(made).store
    await create(store, "row-120", "earlier")

    are_new = await asyncio.gather(*(create(store, id, id) for id in [*ids, "row-249"]))

    # One id was in the journal already, and the other came twice.
    assert [position for position, is_new in enumerate(are_new) if not is_new] == [120, 250]
    prompts = [(await store.verified_events(id))[0].task["prompt"] for id in ids]
    assert prompts == [*ids[:120], "earlier", *ids[121:]]


@pytest.mark.postgres
async def test_a_run_that_the_server_refuses_is_the_only_one_not_created(runtime, postgres):
    store = config_of(runtime(journal=(url := postgres.new_journal()))).store
    await create(store, "first", "Go.")
    sql(url, "ALTER TABLE runs ADD CHECK (id != 'b')")

    results = await asyncio.gather(*(create(store, id, id) for id in "abc"), return_exceptions=True)

    assert [type(results.pop(1)), *results] == [covey.JournalError, True, True]
