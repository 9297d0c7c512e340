"""A batch, whose rows are runs."""

from pathlib import Path

import covey
from benchmarks.growth.measuring import Figures, expect, job


@covey.agent
async def double(task: covey.Task) -> int:
    return 2 * task.input["n"]


@job(200, "rows in a batch")
async def batch(folder: Path, count: int) -> Figures:
    figures, rows = Figures(), [{"n": n} for n in range(count)]
    async with covey.Runtime([double], folder=folder) as runtime:
        await runtime.runs()
        with figures.cpu("the batch"):
            outcome = await runtime.batch("double", rows, id="rows")
        with figures.cpu("reading its results"):
            results = [each.result async for _, each in runtime.results("rows")]
    assert expect("completed", outcome).result["completed"] == count
    assert sorted(results) == [2 * n for n in range(count)]
    figures.journal(folder)
    return figures
