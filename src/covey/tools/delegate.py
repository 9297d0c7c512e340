"""`delegate`: lets a model hand a task to another agent."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from covey.execution.context import Context, frame_of
from covey.execution.tool import Tool
from covey.tools.function import function_tool, with_choices
from covey.types.errors import StepError, ToolError
from covey.types.values import Json, as_text, clip

NAME = "delegate"


async def _delegate(agent: str, prompt: str, ctx: Context, input: Json = None) -> Json:
    """Hand a task to another agent and get its answer.

    It sees nothing of this conversation, so say all that it needs, and name files for it to read
    instead of pasting them. Several calls in one reply run at the same time.

    Args:
        agent: Its name.
        prompt: The task.
        input: JSON data, for an agent that takes some.
    """
    frame = frame_of(ctx)
    if frame.state.delegation > (limit := frame.run.limits.delegations):
        raise ToolError(
            f"this run has reached its limit of {limit:,} delegations (limits.delegations)",
            kind="delegations",
        )
    try:
        return (await ctx.call(agent, prompt, input=input, name=agent)).result
    except StepError as error:
        status = "was rejected" if error.kind == "rejected" else f"failed ({error.kind})"
        work = "" if error.partial is None else f"\nIts unfinished work: {as_text(error.partial)}"
        raise ToolError(f'"{agent}" {status}: {error}{work}', kind="delegate") from error


@cache
def delegate() -> Tool:
    """The generic tool, for listings. `delegate_among` makes the version that an agent gets."""
    return function_tool(_delegate, name=NAME, subject="agent", composite=True)


def delegate_among(team: Mapping[str, str]) -> Tool:
    """`delegate` for an agent that may call `team`, given as descriptions by name."""
    return with_agents(delegate(), team, "You may delegate only to those listed.")


def with_agents(tool: Tool, agents: Mapping[str, str], advice: str = "") -> Tool:
    """A copy of `tool` that lists these agents with their descriptions, and takes no others."""
    lines = (f"- {name}: {clip(about, 1000)}".removesuffix(": ") for name, about in agents.items())
    description = "\n".join([tool.description, "", "Agents:", *lines])
    return with_choices(replace(tool, description=description), "agent", agents, advice)
