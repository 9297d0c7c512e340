"""Timers, signals and questions."""

from pathlib import Path

import covey
from benchmarks.growth.agents import run_many
from benchmarks.growth.measuring import Figures, expect, job
from covey.testing import SkippingClock


@covey.agent
async def daily(task: covey.Task, ctx: covey.Context) -> int:
    for _ in range(task.input):
        await ctx.sleep("1d")
    return task.input


@covey.agent
async def adder(task: covey.Task, ctx: covey.Context) -> int:
    return sum([await ctx.wait_for("number") for _ in range(task.input)])


@covey.agent
async def asker(task: covey.Task, ctx: covey.Context) -> int:
    return sum([await ctx.ask(f"Number {n}?", schema=int) for n in range(task.input)])


@job(100, "sleeps in one run")
async def timers(folder: Path, count: int) -> Figures:
    figures, clock = Figures(), SkippingClock()
    async with covey.Runtime([daily], folder=folder, clock=clock) as runtime:
        expect("waiting", await runtime.run("daily", input=count))
        with figures.cpu("waking it each time"):
            (outcome,) = await clock.advance(runtime, f"{count + 1}d")
    assert expect("completed", outcome).result == count
    figures.journal(folder)
    return figures


@job(100, "sleeping runs")
async def sleepers(folder: Path, count: int) -> Figures:
    figures, clock = Figures(), SkippingClock()
    async with covey.Runtime([daily], folder=folder, clock=clock) as runtime:
        await run_many(runtime, "daily", count, "waiting", input=1)
        with figures.cpu("checking them before a deploy"):
            checks = await runtime.check_runs()
        clock.skip("2d")
        with figures.cpu("waking them all"):
            outcomes = await runtime.tick()
    assert [each.verdict for each in checks] == ["ok"] * count
    assert [each.status for each in outcomes] == ["completed"] * count
    return figures


@job(20, "signals to one run")
async def signals(folder: Path, count: int) -> Figures:
    figures = Figures()
    async with covey.Runtime([adder], folder=folder) as runtime:
        for how, resume in (("one at a time", True), ("all before it goes on", False)):
            run = expect("waiting", await runtime.run("adder", input=count)).run
            with figures.cpu(how):
                for number in range(count):
                    outcome = await runtime.signal(run, "number", number, resume=resume)
                if not resume:
                    outcome = await runtime.resume(run)
            assert expect("completed", outcome).result == sum(range(count))
    figures.journal(folder)
    return figures


@job(20, "questions in one run")
async def questions(folder: Path, count: int) -> Figures:
    figures = Figures()
    async with covey.Runtime([asker], folder=folder) as runtime:
        outcome = await runtime.run("asker", input=count)
        with figures.cpu("answering each"):
            for number in range(count):
                outcome = await runtime.answer(outcome.run, str(number))
    assert expect("completed", outcome).result == sum(range(count))
    return figures


@covey.tool(approval=True)
async def pay(item: int) -> int:
    """Pay for an item."""
    return item


@covey.agent
async def payer(task: covey.Task, ctx: covey.Context) -> int:
    return await ctx.call_tool(pay, {"item": task.input})


async def approve_each(folder: Path, count: int, **options: int) -> Figures:
    figures = Figures()
    fan_out = covey.FanOut("all", items="input.items", agent=payer, **options)
    async with covey.Runtime([fan_out], folder=folder) as runtime:
        with figures.cpu("approving them one at a time"):
            outcome = await runtime.run("all", input={"items": [*range(count)]})
            for _ in range(count):
                outcome = await runtime.approve(expect("waiting", outcome).approvals[0].id)
    assert [*expect("completed", outcome).result.values()] == [*range(count)]
    figures.journal(folder)
    return figures


@job(20, "items with an approval each, 10 open at once")
async def approvals(folder: Path, count: int) -> Figures:
    return await approve_each(folder, count)


@job(20, "items with an approval each, all open at once")
async def open_approvals(folder: Path, count: int) -> Figures:
    return await approve_each(folder, count, concurrency=count)
