import asyncio

import pytest

import covey
from covey.testing import ScriptedModel
from tests.support import collect, until

pytestmark = pytest.mark.both_stores

DAY = 86400
EXPIRED = ("rejected", '"Send it?" was not answered in time')


@covey.agent
async def gate(task, ctx):
    await ctx.approve("Send it?", expires_in=DAY)


@covey.tool(read_only=True)
def ping():
    return "pong"


def once_a_day(then):
    return {"rate_limits": [{"tool": "ping", "calls": 1, "seconds": DAY, "then": then}]}


async def test_a_skip_expires_the_approval_of_a_waiting_run(runtime, clock):
    rt = runtime(gate, clock=clock)
    waiting = await rt.run("gate")
    assert [each.run for each in await rt.approvals()] == [waiting.run]

    clock.skip("2d")

    assert await rt.approvals() == []
    (outcome,) = await rt.recover()
    assert (outcome.status, outcome.error.message) == EXPIRED


async def test_a_skip_expires_the_approval_of_a_live_run(runtime, clock):
    asked = asyncio.Event()

    async def hang(approval):
        asked.set()
        await asyncio.Event().wait()

    handle = await runtime(gate, clock=clock, on_approval=hang).start("gate")
    await asked.wait()

    clock.skip("2d")

    outcome = await handle
    assert (outcome.status, outcome.error.message) == EXPIRED


async def test_a_skip_expires_a_grant(runtime, clock):
    query = covey.tool(lambda: "rows", name="query", resource="DB")

    @covey.agent
    async def analyst(task, ctx):
        await ctx.request_access("DB", "I need to read q3.csv in order to answer about its sales")
        assert await ctx.call_tool(query) == "rows"
        clock.skip("2d")
        await ctx.call_tool(query)

    rt = runtime(analyst, clock=clock, guardian={"resources": {"DB": {}}, "grant_seconds": DAY})

    outcome = await rt.run("analyst")

    assert outcome.status == "rejected"
    assert "its grant is expired" in outcome.error.message


async def test_a_skip_expires_a_blackboard_entry(runtime, clock):
    board = runtime(clock=clock).blackboard("b")
    await board.write("short", 1, ttl=DAY)
    await board.write("long", 2, ttl=3 * DAY)
    assert await board.get("short") == 1

    clock.skip("2d")

    assert [await board.get("short"), await board.get("long")] == [None, 2]


async def test_a_skip_lifts_a_rate_limit_that_refuses(runtime, clock):
    rt = runtime(tools=[ping], clock=clock, policy=once_a_day("refuse"))
    assert [(await rt.call_tool("ping")).status for _ in range(2)] == ["completed", "rejected"]

    clock.skip("2d")

    assert (await rt.call_tool("ping")).result == "pong"


async def test_a_skip_ends_the_wait_for_a_rate_limit(runtime, clock):
    rt = runtime(tools=[ping], clock=clock, policy=once_a_day("wait"))
    await rt.call_tool("ping")
    notes = collect(rt, covey.events.Noted)
    second = asyncio.create_task(rt.call_tool("ping"))
    await until(lambda: any("rate limit" in each.data.get("rule", "") for each in notes))
    assert not second.done()

    clock.skip("2d")

    assert (await second).result == "pong"


async def test_a_skip_ends_a_retry_delay(runtime, clock):
    model = ScriptedModel([covey.ModelError("busy", retryable=True), "done"])
    retry = {"initial_delay": DAY, "max_delay": DAY}
    rt = runtime(covey.ModelAgent("a"), model=model, clock=clock, retry=retry)
    retries = collect(rt, covey.events.StepRetried)
    handle = await rt.start("a")
    await until(lambda: retries)
    assert (retries[0].delay > 3600, len(model.requests)) == (True, 1)

    clock.skip("2d")

    assert (await handle).result == "done"


async def test_a_skip_moves_the_times_of_events_and_the_ages_of_runs(runtime, clock):
    rt = runtime(tools=[ping], clock=clock)
    old = await rt.call_tool("ping")
    assert await rt.runs(older_than="1d") == []

    clock.skip("2d")

    new = await rt.call_tool("ping")
    assert [each.run for each in await rt.runs(older_than="1d")] == [old.run]
    assert [each.run for each in await rt.runs(newer_than="1d")] == [new.run]
    ended = (await rt.events(old.run))[-1].at
    assert all(ended + 2 * DAY <= each.at <= clock.now() for each in await rt.events(new.run))
