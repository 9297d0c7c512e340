"""Undoing a run's effects."""

import asyncio

import pytest
from pydantic import BaseModel

import covey
from covey.testing import ScriptedModel, call
from tests.support.bank import only_question

pytestmark = pytest.mark.both_stores

LOG, FAILURES = [], []


@pytest.fixture(autouse=True)
def _empty():
    LOG.clear()
    FAILURES.clear()


class Booking(BaseModel):
    code: str


def charge(order):
    return f"charge-{order}"


def refund(receipt):
    if FAILURES:
        raise FAILURES.pop()
    LOG.append(receipt)


async def cancel_booking(booking: Booking, hotel, nights, ctx):
    LOG.append((booking.code, hotel, nights, ctx.user))


@covey.tool(undo=cancel_booking)
def book(hotel: str, nights: int = 2) -> Booking:
    return Booking(code="B1")


TRAVEL = covey.ModelAgent(
    "travel",
    model=ScriptedModel(lambda r: "Booked." if r.messages[1:] else call("book", hotel="Ritz")),
    tools=[book],
)


async def order(task, ctx):
    await ctx.step("charge", charge, 1, undo=refund)
    await ctx.step("mail", lambda: None)
    await ctx.call("travel")
    if task.prompt == "ask":
        await ctx.approve("Ship?")
    if task.prompt == "fail":
        raise ValueError("out of stock")


UNDONE = [("B1", "Ritz", 2, None), "charge-1"]


def statuses(effects):
    return [(each["name"], each["status"]) for each in effects]


@pytest.mark.parametrize("prompt", ["", "ask", "fail"])
async def test_each_undo_runs_once_newest_first_and_the_run_is_final(runtime, prompt):
    run = (await runtime(order, TRAVEL).run("order", prompt)).run
    rt = runtime(order, TRAVEL)
    planned = [("book", "planned"), ("mail", "no_undo"), ("charge", "planned")]
    assert (statuses(await rt.undo(run, dry_run=True)), LOG) == (planned, [])

    first, second = await asyncio.gather(rt.undo(run), rt.undo(run))
    assert statuses(first.result) == [("book", "undone"), ("mail", "no_undo"), ("charge", "undone")]
    assert (await runtime(order, TRAVEL).undo(run)) == first == second
    assert await rt.undo(run, dry_run=True) == first.result
    assert (await rt.resume(run)).status == ("cancelled" if prompt else "completed")
    assert (LOG, await rt.approvals()) == (UNDONE, [])


@pytest.mark.parametrize("how", ["cancel", "reject", "reject_if"])
async def test_cancelling_or_rejecting_undoes(runtime, how):
    rt = runtime(order, TRAVEL)
    if how == "reject_if":
        ended = await rt.run("order", reject_if="true")
    else:
        waiting = await rt.run("order", "ask")
        ended = await (
            rt.cancel(waiting.run) if how == "cancel" else rt.reject(waiting.approvals[0].id)
        )
    assert (ended.undo, LOG) == (f"{ended.run}:undo", UNDONE)


async def test_a_run_without_undos_gets_no_undo_run(runtime):
    async def plain(task, ctx):
        await ctx.step("mail", lambda: None)
        await ctx.approve("Go?")

    rt = runtime(plain)
    assert (await rt.cancel((await rt.run("plain")).run)).undo is None
    assert len(await rt.runs()) == 1


async def test_a_failure_undoes_only_on_request(runtime):
    strict = covey.agent(order, name="strict", on_failure="undo")

    async def outer(task, ctx):
        await ctx.call("strict", "fail")

    rt = runtime(order, strict, outer, TRAVEL)
    assert ((await rt.run("order", "fail")).undo, LOG) == (None, [])
    for name in ("strict", "outer"):
        LOG.clear()
        failed = await rt.run(name, "fail")
        assert (failed.status, failed.is_final, LOG) == ("failed", True, UNDONE)
        assert await rt.resume(failed.run) == await rt.cancel(failed.run) == failed
        assert LOG == UNDONE
        with pytest.raises(covey.ConfigError, match="has ended"):
            await rt.signal(failed.run, "go")


async def test_a_spent_budget_is_no_failure_to_undo(runtime):
    rt = runtime(covey.agent(order, on_failure="undo"), TRAVEL)
    stopped = await rt.run("order", budget={"tokens": 1})
    assert (stopped.error.kind, stopped.undo, LOG) == ("budget", None, [])


@pytest.mark.parametrize(("verb", "status"), [("approve", "undone"), ("reject", "skipped")])
async def test_an_undo_that_fails_waits_for_a_person(runtime, verb, status):
    FAILURES.append(ValueError("the bank is closed"))
    rt = runtime(order, TRAVEL, yes=True)
    asked = only_question(await rt.undo((await rt.run("order")).run), "gate")
    assert "the bank is closed" in asked.question
    plan = await rt.undo(asked.run.removesuffix(":undo"), dry_run=True)
    assert [each["status"] for each in plan] == ["undone", "no_undo", "planned"]
    with pytest.raises(covey.ConfigError, match="cannot be cancelled"):
        await rt.cancel(asked.run)
    done = await getattr(runtime(order, TRAVEL), verb)(asked.id)
    assert statuses(done.result)[-1] == ("charge", status)
    assert UNDONE[: 1 + (verb == "approve")] == LOG


async def test_an_effect_in_doubt_waits_for_a_person(runtime):
    began = asyncio.Event()

    async def hang():
        began.set()
        await asyncio.Event().wait()

    async def paying(task, ctx):
        await ctx.step("charge", hang, undo=refund)

    rt = runtime(paying, yes=True)
    handle = await rt.start("paying")
    await began.wait()
    cancelled = await rt.cancel(handle.id)
    (asked,) = await rt.approvals()
    assert (asked.run, LOG) == (cancelled.undo, [])
    await rt.approve(asked.id, data="receipt-9")
    assert LOG == ["receipt-9"]


async def test_a_closure_is_found_by_replay_and_a_missing_function_asks(runtime):
    def make(name="local"):
        async def local(task, ctx):
            for n in range(2):
                await ctx.step("charge", charge, n, undo=lambda r: LOG.append((r, n)))  # noqa: B023

        return runtime(covey.agent(local, name=name))

    run = (await make().run("local")).run
    asked = only_question(await make("other").undo(run), "gate")
    assert "has no function" in asked.question
    await make().approve(asked.id)
    assert LOG == [("charge-1", 1), ("charge-0", 0)]


async def test_a_workflows_undo_takes_the_place_of_those_below_it(runtime):
    def reverse(task):
        LOG.append(("reversed", task.input, task.context))

    def boom(task):
        raise ValueError("no")

    steps = ["travel", {"agent": "order", "undo": "reverse"}, "boom"]
    flow = covey.Sequential("flow", agents=steps, on_failure="undo")
    await runtime(flow, order, TRAVEL, reverse, boom).run("flow", input=7)
    assert LOG == [("reversed", None, {"input": 7}), ("B1", "Ritz", 2, None)]


async def test_a_step_that_was_redone_is_undone_twice(runtime):
    rt = runtime(order, TRAVEL)
    run = (await rt.run("order", "ask")).run
    await rt.resume(run, redo=["charge"])
    await rt.cancel(run)
    assert LOG.count("charge-1") == 2


async def test_a_fork_neither_undoes_nor_keeps_the_originals_effects(runtime):
    rt = runtime(order, TRAVEL)
    run = (await rt.run("order")).run
    await rt.undo((await rt.fork(run, "mail")).run)
    assert UNDONE[:1] == LOG
    await rt.undo(run)
    with pytest.raises(covey.ConfigError, match="was undone"):
        await rt.fork(run, "mail")
    with pytest.raises(covey.ConfigError, match="cannot be undone itself"):
        await rt.undo(f"{run}:undo")


async def test_cancelling_a_batch_undoes_only_its_unfinished_rows(runtime):
    rt = runtime(order, TRAVEL)
    batch = await rt.batch("order", ["", "ask"])
    await rt.cancel(batch.run)
    assert LOG == UNDONE
    done = await rt.undo(batch.run)
    assert (done.status, len(done.result), LOG) == ("completed", 6, UNDONE * 2)


async def test_a_run_and_its_undo_are_purged_together(runtime):
    rt = runtime(order, TRAVEL)
    run = (await rt.run("order")).run
    undo = (await rt.undo(run)).run
    assert await rt.purge(undo) == []
    assert await rt.purge(run) == [run, undo]


async def test_an_undo_that_needs_deps_stays_due_for_a_process_that_has_them(runtime):
    async def paying(task, ctx):
        await ctx.step("charge", charge, 1, undo=ctx.deps.append)
        await ctx.approve("Go?")

    run = (await runtime(paying).run("paying", deps=[])).run
    assert (await runtime(paying).cancel(run)).undo
    await runtime(paying).tick(deps=LOG)
    assert LOG == ["charge-1"]


def test_a_bad_undo_is_refused_before_any_effect():
    with pytest.raises(covey.ConfigError, match='needs "room"'):
        covey.tool(book.function, undo=lambda booking, room: None)
    with pytest.raises(covey.ConfigError, match="nothing to undo"):
        covey.tool(book.function, undo=refund, read_only=True)
    with pytest.raises(covey.ConfigError, match="should be a function"):
        covey.tool(book.function, undo="refund")


async def test_an_agent_that_stopped_halfway_is_asked_about(runtime):
    async def half(task, ctx):
        await ctx.step("charge", charge, 1)
        await ctx.wait_for("settled")

    def reverse(task):
        LOG.append(task.input)

    rt = runtime(
        half, reverse, covey.Sequential("w", agents=[{"agent": "half", "undo": "reverse"}])
    )
    await rt.cancel((await rt.run("w")).run)
    (asked,) = await rt.approvals()
    await rt.approve(asked.id, data="charge-1")
    assert LOG == ["charge-1"]


async def test_an_undo_that_could_not_work_fails_before_the_effect(runtime):
    async def misspelt(task, ctx):
        await ctx.call("order", undo="refnd")

    async def too_early(task, ctx):
        receipt = await ctx.step("charge", LOG.append, 1, undo=lambda: refund(receipt))

    rt = runtime(misspelt, too_early, order)
    assert 'unknown agent "refnd"' in (await rt.run("misspelt")).error.message
    assert "set only after the step" in (await rt.run("too_early")).error.message
    with pytest.raises(covey.ConfigError, match="only undo runs"):
        await rt.run("order", id="o:undo")
    assert LOG == []
