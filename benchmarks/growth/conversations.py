"""Handoffs, steering and caps across runs."""

import itertools
from pathlib import Path
from typing import Any

import covey
from benchmarks.growth.agents import Model, run_many, says
from benchmarks.growth.measuring import Figures, expect, job
from covey.testing import call


@job(40, "conversations with a handoff")
async def handoffs(folder: Path, count: int) -> Figures:
    handoff = call("handoff", agent="billing", reason="A refund.")
    desk = covey.ModelAgent("desk", handoffs=["billing"], model=says(handoff))
    billing = covey.ModelAgent("billing", model=Model(lambda _: "Refunded.", "billing"))
    figures = Figures()
    async with covey.Runtime([desk, billing], folder=folder) as runtime:
        with figures.cpu("two turns of each"):
            for prompt, number in itertools.product(("Refund it.", "And this."), range(count)):
                outcome = await runtime.run("desk", prompt, session=f"s{number}", user="ann")
                assert expect("completed", outcome).result == "Refunded."
    figures.journal(folder)
    return figures


@job(100, "steering messages in one run")
async def steering(folder: Path, count: int) -> Figures:
    @covey.tool(read_only=True)
    async def work(number: int) -> int:
        await runtime.steer("steered", f"Also do {number}.")
        return number

    def script(request: covey.Request) -> Any:
        if (number := next(turns)) < count:
            return call("work", number=number)
        return str(sum(each.text.count("Also do") for each in request.messages))

    figures, turns = Figures(), itertools.count()
    agent = covey.ModelAgent("clerk", tools=[work], model=Model(script))
    async with covey.Runtime([agent], folder=folder, limits={"iterations": count + 9}) as runtime:
        with figures.cpu("the run, with one in each turn"):
            outcome = await runtime.run("clerk", "Go.", id="steered")
    assert expect("completed", outcome).result == str(count)
    figures.journal(folder)
    return figures


@job(100, "runs under caps across runs")
async def caps(folder: Path, count: int) -> Figures:
    budgets = [{"per": "user", "window": "1d", "tokens": 10**9}, {"window": "1d", "tokens": 10**9}]
    figures, agent = Figures(), covey.ModelAgent("clerk", model=says("Done."))
    async with covey.Runtime([agent], folder=folder, budgets=budgets) as runtime:
        with figures.cpu("the runs"):
            outcomes = await run_many(runtime, "clerk", count, user="ann")
        assert await runtime.spend()
    assert sum(each.usage.output_tokens for each in outcomes) == 20 * count
    return figures
