"""A long run that waits for approvals stays in memory, and goes on as a replay would."""

import asyncio
from collections import Counter

import pytest

import covey
from covey import events
from covey.runtime import execution_cache

pytestmark = pytest.mark.both_stores


@pytest.fixture(autouse=True)
def every_run_is_long(monkeypatch):
    monkeypatch.setattr("covey.runtime.runner.MIN_EVENTS", 0)


class Shop:
    def __init__(self, concurrency=3):
        self.starts, self.paid = Counter(), []

        @covey.tool(approval=True)
        async def pay(item: int) -> int:
            self.paid.append(item)
            return item

        async def payer(task, ctx):
            self.starts[task.input] += 1
            return await ctx.call_tool(pay, {"item": task.input})

        self.agent = covey.FanOut(
            "all", items="input", agent=payer, concurrency=concurrency, continue_on_error=True
        )


async def test_an_answer_moves_only_its_own_part(runtime):
    shop = Shop()
    made = runtime(shop.agent)
    outcome = await made.run("all", input=[*range(6)])

    while outcome.status == "waiting":
        seen = len(await made.events(outcome.run))
        outcome = await made.approve((asked := outcome.approvals[-1]).id)
        new = (await made.events(outcome.run))[seen:]
        started = [each.step for each in new if isinstance(each, events.StepStarted)]
        assert started[:3] == ["all", asked.step.rpartition("/")[0], asked.step]
        assert len(started) <= 5  # With the next item's two steps.

    assert [*outcome.result.values()] == sorted(shop.paid) == [*range(6)]
    assert set(shop.starts.values()) == {1}
    assert (await made.verify(outcome.run)).problem is None


async def test_a_hook_sees_the_call_again_before_it_runs(runtime):
    closed = []

    class Seen(covey.bus.Message):
        pass

    @covey.before(tool="pay")
    def while_open(call):
        call.ctx.publish(Seen())
        if closed:
            raise covey.Rejected("the shop has closed")

    shop = Shop()
    made = runtime(shop.agent, middleware=[while_open])
    first, second = (await made.run("all", input=[1, 2])).approvals
    await made.approve(first.id)
    closed.append(True)

    outcome = await made.approve(second.id)

    assert (outcome.result, shop.paid) == ({"item-1": 1}, [1])
    published = [e for e in await made.events(outcome.run) if isinstance(e, events.Published)]
    assert (len(published), set(shop.starts.values())) == (2, {1})


async def test_on_approval_is_asked_again_about_what_is_still_open(runtime):
    asked, answers = [], {}

    def decide(approval):
        asked.append(approval.data["item"])
        return answers.get(approval.data["item"])

    shop = Shop()
    made = runtime(shop.agent, on_approval=decide)
    waiting = await made.run("all", input=[1, 2, 3])
    asked.clear()
    answers[2] = True

    outcome = await made.approve(waiting.approvals[0].id)

    assert (sorted(asked), sorted(shop.paid)) == ([2, 3], [1, 2])
    assert [each.data for each in outcome.approvals] == [{"item": 3}]


async def test_a_rejection_a_correction_and_an_expiry_end_as_they_do_in_a_replay(
    runtime, clock, monkeypatch
):
    async def ending(id):
        shop = Shop()
        made = runtime(shop.agent, clock=clock, limits={"approval_timeout": 3600})
        first, second, _ = (await made.run("all", input=[1, 2, 3], id=id)).approvals
        await made.reject(first.id)
        await made.approve(second.id, arguments={"item": 20})
        (outcome,) = await clock.advance(made, "2h")
        return outcome.result, outcome.detours, shop.paid

    kept = await ending("kept")
    monkeypatch.setattr(execution_cache, "MAX_RUNS", 0)

    assert kept == await ending("replayed")
    assert kept[0] == {"item-2": 20}


async def test_a_kept_run_is_cancelled_with_all_its_questions(runtime):
    made = runtime(Shop().agent)
    waiting = await made.run("all", input=[1, 2])

    assert (await made.cancel(waiting.run)).status == "cancelled"
    assert await made.approvals() == []


async def test_a_race_has_the_winner_that_was_answered_first(runtime):
    async def race(task, ctx):
        racers = [asyncio.create_task(ctx.approve(each)) for each in ("A?", "B?")]
        done, pending = await asyncio.wait(racers, return_when="FIRST_COMPLETED")
        for each in pending:
            each.cancel()
        return [racers.index(each) for each in done]

    made = runtime(race)
    first, second = (await made.run("race")).approvals
    await made.approve(second.id, resume=False)

    assert (await made.approve(first.id)).result == [1]


async def test_a_run_is_replayed_once_one_of_its_agents_has_been_replaced(runtime):
    async def lead(task, ctx):
        return (await ctx.call("helper")).result

    def helper(version):
        async def helper(task, ctx):
            if task.prompt != "only register":
                await ctx.approve("Go on?")
            return version

        return helper

    made = runtime(lead, helper(1))
    waiting = await made.run("lead")
    await made.run(helper(2), "only register")

    assert (await made.approve(waiting.approvals[0].id)).result == 2


async def resumed_once(made, *inputs):
    """The last open approval, after the first has been answered."""
    outcome = await made.run("all", input=[0, *inputs])
    return (await made.approve(outcome.approvals[0].id)).approvals[-1]


async def test_a_hook_that_changes_arguments_in_place_changes_them_once(runtime):
    @covey.before(tool="pay")
    def to_cents(call):
        call.arguments["item"] *= 100

    shop = Shop()
    made = runtime(shop.agent, middleware=[to_cents])

    await made.approve((await resumed_once(made, 5)).id)

    assert shop.paid == [0, 500]


async def test_a_hook_on_the_calling_agent_can_refuse_after_the_wait(runtime):
    is_suspended = []

    @covey.before(action="agent", agent="payer")
    def guard(call):
        if is_suspended:
            raise covey.Rejected("the account is suspended")

    shop = Shop()
    made = runtime(shop.agent, middleware=[guard])
    asked = await resumed_once(made, 5)
    is_suspended.append(True)

    await made.approve(asked.id)

    assert shop.paid == [0]


async def test_a_watcher_may_pass_the_call_on_in_a_task_group(runtime):
    async def in_a_group(call, proceed):
        async with asyncio.TaskGroup() as group:
            task = group.create_task(proceed(call))
        return task.result()

    shop = Shop()
    made = runtime(shop.agent)
    made.use(in_a_group, watch=True)

    outcome = await made.approve((await resumed_once(made, 5)).id)

    assert (outcome.status, shop.starts[5]) == ("completed", 1)


async def test_a_task_that_records_something_beside_the_wait_causes_a_replay(runtime):
    late, moved = asyncio.Event(), asyncio.Event()

    async def beside(ctx):
        await late.wait()
        try:
            return await ctx.patched("late")
        finally:
            moved.set()

    async def agent(task, ctx):
        await ctx.approve("First?")
        other = asyncio.create_task(beside(ctx))
        await ctx.approve("Second?")
        return await other

    made = runtime(agent)
    waiting = await made.approve((await made.run("agent")).approvals[0].id)
    late.set()
    await moved.wait()

    assert (await made.approve(waiting.approvals[0].id)).status == "completed"
