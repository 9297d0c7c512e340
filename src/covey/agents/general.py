"""The built-in agents for a run that names no agent."""

from covey.agents.function import FunctionAgent
from covey.agents.model import ModelAgent
from covey.execution.context import Context
from covey.types.task import Task
from covey.types.values import Json

GENERAL = ModelAgent(
    "covey:general",
    description="A general assistant with every tool.",
    instructions=(
        "You are a capable assistant working in the user's project folder. Look at files before "
        "you make claims about them. If another agent suits the task better, delegate it. Answer "
        "directly and briefly, and say so if you could not do something."
    ),
    tools=["*"],
)


async def _call_one_tool(task: Task, ctx: Context) -> Json:
    """Calls the tool that the prompt names, with the input as its arguments."""
    return await ctx.call_tool(task.prompt, task.input, name=task.prompt)


ONE_TOOL = FunctionAgent(_call_one_tool, name="covey:tool")
