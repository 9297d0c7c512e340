"""Cancelling ends a run for good, and keeps what is known about it."""

import pytest

import covey
from covey.execution.run_state import RunState
from covey.testing import ScriptedModel


def failing():
    model = ScriptedModel(lambda request: "A draft.", input_usd=1000, output_usd=1000)

    async def work(task, ctx):
        await ctx.call("writer", task.prompt)
        if task.prompt == "wait":
            await ctx.approve("Go on?")
        raise ValueError("the printer is on fire")

    return covey.ModelAgent("writer", model=model), work


async def test_a_cancelled_failure_keeps_its_error_and_its_cost(runtime):
    rt = runtime(*failing())
    failed = await rt.run("work")
    cancelled = await runtime().cancel(failed.run, by="ann")
    record = RunState(await rt.events(failed.run))

    assert failed.usage.cost_usd > 0
    assert cancelled.status == "cancelled"
    assert (cancelled.error, cancelled.usage) == (failed.error, failed.usage)
    assert "on fire" in record.root.traceback
    assert record.top.notes["cancelled"] == "the run was cancelled by ann"
    assert await rt.resume(failed.run) == cancelled


@pytest.mark.parametrize("prompt", ["fail", "wait"])
async def test_a_cancelled_batch_keeps_the_cost_of_its_rows(runtime, prompt):
    rt = runtime(*failing())
    before = await rt.batch("work", [prompt, prompt])
    cancelled = await runtime().cancel(before.run)
    (listed,) = await rt.runs(before.run)

    assert before.usage.cost_usd > 0
    assert (listed.status, listed.usage, cancelled.usage) == ("cancelled", *[before.usage] * 2)
    if prompt == "fail":
        assert (cancelled.error, cancelled.result) == (before.error, before.result)
