"""What format 5 stores differently, and the script that wrote it down. Never run that again.

`format-5.db` and `format-4-shared.db` have the same runs, each written by a release of its format:
a conversation whose last turn waits, a workflow that waits with a large result in its context, and
a batch with a failed row and a waiting row. The keys beside them protect nothing else.
"""

import asyncio
import contextlib
import sqlite3
import sys
from pathlib import Path

import covey
from covey.testing import ScriptedModel, call

HERE = Path(__file__).parent
TURNS, ITEMS = 20, 12
FAILING = []


@covey.tool(approval=True)
async def refund() -> str:
    """Refund the order."""
    return "refunded"


def reply(request):
    last = request.messages[-1]
    return call("refund") if last.text == "Refund it." else f"{len(request.messages)} messages"


async def describe(task):
    return f"item {task.input} " * 40


async def check(task, ctx):
    await ctx.approve(f"Check {task.input}?")
    return task.context["first"][f"item-{task.input}"][:7]


async def row(task, ctx):
    if task.input in FAILING:
        raise covey.CoveyError("not yet")
    return (await ctx.approve("Go on?")).approved


def make_runtime(**settings):
    parts = {"first": describe, "second": check}
    steps = [covey.FanOut(name, items="input", agent=each) for name, each in parts.items()]
    agents = [covey.ModelAgent("clerk", tools=[refund]), covey.Sequential("both", agents=steps)]
    return covey.Runtime([*agents, row], model=ScriptedModel(reply), **settings)


async def write(journal):
    FAILING.append(1)
    async with make_runtime(journal=journal) as runtime:
        for turn in range(TURNS):
            await runtime.run("clerk", f"Message {turn}. " * (turn % 2 * 30 + 1), session="s")
        await runtime.run("clerk", "Refund it.", session="s", id="last")
        await runtime.run("both", input=[*range(1, ITEMS + 1)], id="flow")
        await runtime.batch("row", [1, 2], id="batch", budget={"tokens": 1000})


if __name__ == "__main__":
    asyncio.run(write(journal := HERE / sys.argv[1]))
    with contextlib.closing(sqlite3.connect(journal)) as db:
        db.execute("VACUUM")
    journal.with_name(f"{journal.name}-owners").rmdir()
