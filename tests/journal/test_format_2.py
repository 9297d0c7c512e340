"""Journals of format 2 must open, whole, and go on, in every later release."""

import asyncio
import shutil

import pytest

from tests.journal import format_2
from tests.support.servers import Temporal, sql


async def test_a_batch_over_pools_keeps_its_spend_and_goes_on(tmp_path):
    journal = shutil.copy(format_2.HERE / "format-2.db", tmp_path)
    async with format_2.make_runtime(journal=journal) as runtime:
        statuses = {key: outcome.status async for key, outcome in runtime.results("batch")}
        assert statuses == {"1": "completed", "2": "failed", "3": "waiting", "4": "completed"}
        (question,) = await runtime.approvals()
        assert (await runtime.approve(question.id)).status == "completed"

        same = await runtime.batch("swarm", format_2.TASKS, id="batch")
        more = await runtime.batch("swarm", format_2.TASKS, id="batch", budget={"tokens": 2000})

    assert (same.error.kind, same.usage.tokens) == ("budget", 300)
    assert (more.status, more.usage.tokens) == ("completed", 400)


@pytest.mark.temporal
async def test_a_fan_out_that_waits_on_a_cluster_goes_on(postgres, tmp_path):
    from covey.cluster import Worker

    sql(journal := f"{postgres.url}?schema=format_2", (format_2.HERE / "format-2.sql").read_text())
    with Temporal(tmp_path) as temporal:
        async with format_2.make_runtime(journal=journal, engine=temporal.url) as runtime:
            working = asyncio.create_task((worker := Worker(runtime)).run())
            (question,) = await runtime.approvals()
            outcome = await runtime.approve(question.id)
            problems = {(await runtime.verify(info.run)).problem for info in await runtime.runs()}
            worker.stop()
            await working

    assert (outcome.run, outcome.result) == ("fan", {"item-1": 2, "item-2": 1})
    assert (outcome.usage.tokens, problems) == (200, {None})
