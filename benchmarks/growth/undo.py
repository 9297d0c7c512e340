"""Undoing a run's effects."""

from pathlib import Path

import covey
from benchmarks.growth.measuring import Figures, expect, job

REFUNDED: list[int] = []


async def charge(number: int) -> int:
    return number


async def refund(number: int) -> None:
    REFUNDED.append(number)


@covey.agent
async def shop(task: covey.Task, ctx: covey.Context) -> None:
    async def nested(number: int) -> None:
        await refund(number)

    undo = nested if task.prompt == "nested" else refund
    for number in range(task.input):
        await ctx.step(f"charge-{number}", charge, number, undo=undo)


async def undone(folder: Path, count: int, kind: str) -> Figures:
    figures = Figures()
    REFUNDED.clear()
    async with covey.Runtime([shop], folder=folder) as runtime:
        outcome = expect("completed", await runtime.run("shop", kind, input=count))
        with figures.cpu("undoing the run"):
            expect("completed", await runtime.undo(outcome.run))
    assert REFUNDED[::-1] == [*range(count)]
    return figures


@job(100, "effects with an undo")
async def effects(folder: Path, count: int) -> Figures:
    figures = await undone(folder, count, "top-level")
    figures.journal(folder)
    return figures


@job(20, "effects whose undo is a nested function")
async def nested_undos(folder: Path, count: int) -> Figures:
    return await undone(folder, count, "nested")
