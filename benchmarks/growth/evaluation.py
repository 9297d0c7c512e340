"""Feedback, cases from runs and evaluations."""

from pathlib import Path

import covey
from benchmarks.growth.agents import clerk_in, look_up, run_many, says
from benchmarks.growth.measuring import Figures, job
from covey.testing import call


@job(25, "runs with feedback")
async def feedback(folder: Path, count: int) -> Figures:
    figures, wrong = Figures(), says(call("look_up", number=0), "Not done.", name="wrong")
    async with clerk_in(folder, 1) as runtime:
        runtime.add(covey.ModelAgent("rival", tools=[look_up], model=wrong))
        outcomes = await run_many(runtime, "clerk", count)
        with figures.cpu("giving it, and making a case of each"):
            for each in outcomes:
                await runtime.feedback(each.run, good=True)
            liked = await runtime.runs(feedback="good", limit=2 * count)
            cases = [await runtime.case(each.run) for each in liked]
        with figures.cpu("evaluating two variants on those"):
            report = await runtime.evaluate(["clerk", "rival"], cases)
    assert len(report.result["results"]) == count
    assert (report.pass_rate("clerk"), report.pass_rate("rival")) == (1, 0)
    figures.journal(folder)
    return figures
