"""Workers leave a damaged run alone."""

import pytest

import covey
from covey.runtime.runtime import config_of
from tests.support import until
from tests.support.servers import sql

pytestmark = pytest.mark.temporal


@covey.agent
async def gate(task, ctx):
    await ctx.approve("Go on?")


async def test_a_worker_tries_a_damaged_run_once_and_a_resume_takes_it_up_again(cluster, caplog):
    journal = cluster.settings["journal"]
    async with covey.Runtime([gate], journal=journal) as local:
        (asked,) = (await local.run(gate, id="a")).approvals
        await local.approve(asked.id, resume=False)
    sql(journal, "UPDATE events SET type = type || '!' WHERE seq = 2")

    client = await cluster(gate, workers=1)
    await until(lambda: sql(journal, "SELECT damaged, queued FROM runs") == [(1, None)])

    assert await config_of(client).store.outbox.overdue() == []
    assert caplog.text.count("in run a, entry 2 was changed") == 1
    sql(journal, "UPDATE events SET type = replace(type, '!', '')")
    assert (await client.resume("a")).status == "completed"
