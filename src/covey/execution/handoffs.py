"""Handoffs. The agent that takes over is a child step, so policy and budgets carry over to it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from covey.execution.frame import Frame
from covey.execution.protocols import Agent
from covey.types.conversation import SUCCESSOR_NOTE
from covey.types.errors import ConfigError, CoveyError
from covey.types.events import HandedOff
from covey.types.task import Task
from covey.types.values import Json, plain

if TYPE_CHECKING:
    from covey.execution.context import Context

MAX_HANDOFFS = 5
"""In one turn."""
CONTEXT_KEY = "handoff"


async def hand_off(ctx: "Context", to: Agent | str, reason: str, so_far: Sequence[Json]) -> Json:
    """The result of `to`. `so_far` is what the agent did and heard in this turn."""
    frame = ctx._frame
    if frame.state.action != "agent" or not frame.scope.in_conversation:
        raise ConfigError(
            "only an agent in the conversation can hand off: not a tool or a delegate"
        )
    if frame.scope.handoff_count >= MAX_HANDOFFS:
        raise CoveyError(f"this turn has had {MAX_HANDOFFS} handoffs", kind="too_many_handoffs")
    name = to if isinstance(to, str) else to.name
    if frame.run.services.agent(name).name == ctx.agent:  # Later turns must find it by its name.
        raise ConfigError(f'"{name}" cannot hand off to itself')
    if frame.state.handed_to is None:
        frame.emit(HandedOff(agent=ctx.agent, to=name, reason=str(reason)))
    frame.scope = replace(frame.scope, handoff_count=frame.scope.handoff_count + 1)
    task = Task.from_json(frame.state.exact_input)
    entry = {"from": ctx.agent, "reason": reason} | ({"so_far": list(so_far)} if so_far else {})
    context = {**task.context, CONTEXT_KEY: [*task.context.get(CONTEXT_KEY, ()), entry]}
    return await pass_on(ctx, name, replace(task, context=context))


def successor_of(frame: Frame) -> str | None:
    """The agent to which this agent handed the conversation before this call, if it exists."""
    step, run = frame.state, frame.run
    if recorded := (step.notes or {}).get(SUCCESSOR_NOTE):
        return str(recorded)
    name = run.state.handoffs.get(frame.scope.agent)
    has_begun = step.children or step.handed_to
    if name is None or has_begun or not frame.scope.in_conversation:
        return None
    try:
        run.services.agent(name)
    except ConfigError:
        return None
    return str(frame.note(SUCCESSOR_NOTE, name))


async def pass_on(ctx: "Context", name: str, task: Task) -> Json:
    outcome = await ctx.call(
        name,
        task.prompt,
        input=task.input,
        files=task.files,
        context=task.context,
        history=task.history,
        name=name,
        for_user=True,
        on_change="keep",
    )
    return plain(outcome.result)
