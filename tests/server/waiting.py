"""Agents that wait for timers and signals, and one that is undone."""

import asyncio

import covey


@covey.agent
async def patient(task, ctx):
    """The prompt is `signal`, `ask`, `both`, or how long to sleep."""
    if task.prompt == "signal":
        return await ctx.wait_for("signed", timeout="3d")
    if task.prompt == "ask":
        await ctx.approve("Go on?")
    elif task.prompt == "both":
        await asyncio.gather(ctx.approve("Go on?"), ctx.sleep("2d"))
    else:
        await ctx.sleep(task.prompt)
    return "done"


def give_back(receipt):
    return None


@covey.agent(on_failure="undo")
async def checkout(task, ctx):
    """The prompt names a step that has no undo."""
    await ctx.step("charge", str, 7, undo=give_back)
    await ctx.step(task.prompt.replace("/", ""), str, 8)
    raise ValueError("out of stock")


order = covey.Sequential(
    "order",
    agents=[
        "echo",
        {"wait_for": "signed", "timeout": "3d"},
        {"sleep": "2d"},
        {"agent": "echo", "name": "last"},
    ],
)
AGENTS = (patient, checkout, order)
