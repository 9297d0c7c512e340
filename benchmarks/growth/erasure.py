"""Purging runs, and forgetting a user."""

from pathlib import Path

import covey
from benchmarks.growth.agents import kilobyte, run_many
from benchmarks.growth.measuring import Figures, job


@covey.agent
async def noter(task: covey.Task, ctx: covey.Context) -> str:
    await ctx.memory.put(ctx.run, task.prompt)
    return kilobyte(int(task.prompt)) * 4  # Long enough to be stored as a text of its own.


@job(100, "runs of one user")
async def erase(folder: Path, count: int) -> Figures:
    figures = Figures()
    async with covey.Runtime([noter], folder=folder) as runtime:
        await run_many(runtime, "noter", count, user="ann")
        with figures.cpu("purging one"):
            assert await runtime.purge("run-0") == ["run-0"]
        with figures.cpu("purging half"):
            half = await runtime.purge(*(f"run-{n}" for n in range(1, count // 2)))
        with figures.cpu("forgetting the user"):
            rest = await runtime.forget("ann")
        assert 1 + len(half) + len(rest) == count
        assert not await runtime.runs()
        assert not await runtime.memory("ann").keys()
    return figures
