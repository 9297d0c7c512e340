"""Agents that ask their user, and one that hands over."""

import asyncio

import covey


@covey.agent
async def survey(task, ctx):
    """Asks each line of the prompt. One that ends with ! is for an approver."""
    if task.history:
        return f"Then {task.prompt}"
    answers = []
    for line in task.prompt.splitlines():
        if line.endswith("!"):
            answers.append(str((await ctx.approve(line)).approved))
        else:
            answers.append(await ctx.ask(line, options=["7", line]))
    return " and ".join(answers)


@covey.agent
async def both(task, ctx):
    return (await asyncio.gather(ctx.ask("Sure?"), ctx.approve("Pay?")))[0]


@covey.agent
async def triage(task, ctx):
    return await ctx.handoff("survey", reason=task.prompt)


AGENTS = (survey, both, triage)
