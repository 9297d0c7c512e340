"""The agent that the A2A TCK tests. `covey_tck.py` puts the scenario's name in the prompt."""

import asyncio

import covey


@covey.agent
async def scenarios(task, ctx):
    """Acts out the scenarios of the A2A TCK."""
    if "tck-input-required" in task.prompt:
        await ctx.approve("Go on?")
    elif "tck-artifact-data" in task.prompt:
        return {"key": "value", "count": 42}
    elif "test-resubscribe" in task.prompt:
        await asyncio.sleep(4)
    return "Generated text content"
