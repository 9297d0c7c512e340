"""Runs steps and groups under the workflow's rules. Each returns a result, or `SKIPPED`."""

from collections.abc import Iterable
from dataclasses import replace

from covey.types.errors import StepError
from covey.types.values import Json
from covey.workflows.expression import ConditionError
from covey.workflows.fallbacks import StepFailure, recover
from covey.workflows.flow import SKIPPED, Body, Flow
from covey.workflows.handoff import hand_over
from covey.workflows.step import Assignment, Step


async def run_step(flow: Flow, step: Step, name: str | None = None) -> Json:
    """`name`, such as a tag, replaces the step's name."""
    name, task = name or step.name, flow.task_for(step)
    try:
        task = flow.apply_assignment(step, task)
        return flow.keep(name, await hand_over(flow, step, name, task))
    except ConditionError as error:
        failure = StepFailure.of(name, error)
    return flow.keep(name, await recover(flow, failure, task))


async def run_sequence(flow: Flow, steps: Iterable[Step]) -> Json:
    """Returns the result of the last step that was not skipped."""
    last = SKIPPED
    for step in steps:
        if (result := await run_step(flow, step)) is not SKIPPED:
            last = result
    return last


async def run_stage(flow: Flow, name: str, body: Body, assignment: Assignment) -> Json:
    """Run a branch or a phase: a group with a task, a timeout and a result of its own."""
    task = flow.task
    try:
        task = flow.apply_assignment(assignment, task)
        return flow.keep(name, await flow.group(name, body, task, assignment.timeout))
    except (ConditionError, StepError) as error:
        # A failure of a step inside the group has already been through the fallbacks.
        if isinstance(error, StepError) and not flow.group_timed_out(error):
            raise
        failure = StepFailure.of(name, error)
    return flow.keep(name, await recover(flow, failure, replace(task, context=flow.results)))
