"""`Scope`: what a step inherits from its parent, such as limits, budgets and rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from covey.execution.budgets import BudgetScope
from covey.execution.protocols import Agent, Hierarchy, PoolSlot, Restriction, Validator, traits_of
from covey.types.limits import Budget, Limits
from covey.types.task import Task
from covey.types.values import digest

if TYPE_CHECKING:
    from covey.execution.frame import Frame


class Inputs(NamedTuple):
    """Which earlier results a workflow has put in a step's task. See `StepStarted`."""

    receives: tuple[str, ...] | None = None
    split_after: str | None = None


ALL_INPUTS = Inputs()


@dataclass(frozen=True, slots=True)
class Scope:
    """A step that changes its scope replaces its own copy."""

    limits: Limits
    max_depth: int
    depth: int = -1
    agent: str = ""
    budgets: tuple[BudgetScope, ...] = ()
    restrictions: tuple[Restriction, ...] = ()
    hierarchy: Hierarchy | None = None
    pool_slots: tuple[PoolSlot, ...] = ()
    definitions: Mapping[str, str] = field(default_factory=dict)
    """Agents' definitions by name, as the enclosing workflows recorded them when they began."""
    speaks_to_user: bool = True
    """The agent's result is known to be the run's answer, so its text is streamed as that."""
    in_conversation: bool = True
    """No tool called the agent, at any level. So it can be steered, and can hand off."""
    handoff_count: int = 0
    """How many handoffs of this turn have led to the agent."""
    worktree: Path | None = None
    """Takes the place of the run's workspace."""
    has_output_schema: bool = False
    """The agent's replies are JSON for code to read."""

    # These apply only to the agents that the current agent calls itself.
    distributes: bool = False
    """On a cluster, each called agent becomes a child run."""
    shared_task: Task | None = None
    """The task that a workflow or a pool passes to every agent, needed or not."""
    inputs: Inputs = ALL_INPUTS
    """What the workflow's latest call has in its task."""
    validator: Validator | None = None
    """A workflow's validator for the next `ctx.call` only, which clears this field."""


def scope_of_agent(frame: "Frame", agent: Agent, budget: Budget | None, *, for_user: bool) -> Scope:
    """The scope within a call of `agent`, to which its caller may have given a `budget`."""
    run, outer, traits = frame.run, frame.scope, traits_of(agent)
    depth, max_depth, budgets = outer.depth + 1, outer.max_depth, outer.budgets
    own = traits.limits.given() if traits.limits else {}
    if "depth" in own and "depth" not in run.overrides.model_fields_set:
        max_depth = min(max_depth, depth + own["depth"])
    for whose, cap in (("own", traits.budget), ("given", budget)):
        if cap:
            id = f"{run.id}/{digest([frame.key, whose])}"
            caller = frame.parent.state.agent if frame.parent else ""
            file = run.services.file_of(agent.name if whose == "own" else caller)
            budgets += (BudgetScope(id, cap, frame.state, agent.name, file=file),)
    added = (each for each in traits.restrictions if each not in outer.restrictions)
    assert frame.parent is not None
    is_root = frame.parent is run.top and not run.state.started.origin
    in_conversation = outer.in_conversation and frame.parent.state.action in ("agent", "group")
    return replace(
        outer,
        in_conversation=in_conversation,
        speaks_to_user=is_root or (for_user and in_conversation and outer.speaks_to_user),
        has_output_schema=traits.output_schema is not None,
        agent=agent.name,
        depth=depth,
        max_depth=max_depth,
        limits=run.limits.overlaid(traits.limits).overlaid(run.overrides),
        budgets=budgets,
        restrictions=(*outer.restrictions, *added),
        distributes=False,
        shared_task=None,
        inputs=ALL_INPUTS,
    )
