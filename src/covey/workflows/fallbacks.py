"""Fallbacks: what replaces a step that fails, or whose result fails validation."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self

from covey.execution.protocols import Agent, Validator
from covey.types.errors import CoveyError, Rejected, StepError
from covey.types.task import Task
from covey.types.values import Json, clip
from covey.workflows.flow import SKIPPED, Flow, review_data
from covey.workflows.spec import MANUAL_REVIEW
from covey.workflows.step import name_of
from covey.workflows.validation import UnmergedChanges, validate, validator_of

_TIMEOUTS = ("timeout", "call_timeout", "expired")
_ORCHESTRATION_KINDS = ("config", "depth", "condition", "no_route", "consensus")


@dataclass(frozen=True, slots=True)
class StepFailure:
    step: str
    kind: Literal["agent_timeout", "agent_error", "orchestration_error"]
    error: CoveyError
    result: Json = SKIPPED
    """The result that failed validation, which a person may still accept."""
    unmerged: UnmergedChanges | None = None
    """The changes that go with `result`. They are merged if a person accepts the result."""
    proceed: Callable[[], Awaitable[Json]] | None = None
    """Runs the step if a handoff rule blocked it and a person overrules the rule."""
    suffix: str = ""
    """Added to the substitutes' step names, to tell several failures of one step apart."""

    @classmethod
    def of(cls, step: str, error: CoveyError) -> Self:
        if error.kind in _ORCHESTRATION_KINDS:
            return cls(step, "orchestration_error", error)
        return cls(step, "agent_timeout" if error.kind in _TIMEOUTS else "agent_error", error)

    def to_json(self) -> Json:
        data = {"step": self.step, "kind": self.error.kind, "message": str(self.error)}
        if self.unmerged:
            data["diff"] = self.unmerged.diff
        result = self.error.partial if self.result is SKIPPED else self.result
        return data if result is None else data | {"result": result}


async def recover(flow: Flow, failure: StepFailure, task: Task) -> Json:
    """Apply the workflow's fallback, and return the value to use as the step's result.

    Call this outside `except`. Otherwise a substitute's failure would be chained to the original
    failure, and a resume would retry both steps.
    """
    fallback = flow.spec.fallback_for(failure.step, failure.kind)
    if fallback == "fail":
        raise failure.error
    if isinstance(failure.error, StepError):
        flow.frame.handled(failure.error)
    if fallback == "skip_agent":
        flow.detour(failure.step, "skipped", str(failure.error))
        return SKIPPED
    if fallback == "escalate":
        return await escalate(flow, failure, task, flow.spec.levels_with_review())
    return await _call_substitute(fallback, "fell_back", flow, failure, task)


async def escalate(
    flow: Flow, failure: StepFailure, task: Task, levels: Sequence[Agent | str]
) -> Json:
    """Try each of `levels` until one gives a valid result. Otherwise raise the last failure."""
    for level in levels:
        validator = None if flow.is_person(level) else validator_of(flow.spec)
        call = partial(_call_substitute, level, "escalated", flow, failure, task)
        try:
            checked = await validate(flow.frame, call, validator)
        except Rejected:
            raise
        except StepError as error:
            failure = replace(failure, error=error)
            continue
        if (problem := checked.failure) is None:
            return checked.result
        invalid_result = CoveyError(f'"{name_of(level)}": {problem}', kind=problem.kind)
        failure = replace(
            failure, error=invalid_result, result=checked.result, unmerged=checked.unmerged
        )
    raise failure.error


async def _call_substitute(
    agent: Agent | str,
    action: str,
    flow: Flow,
    failure: StepFailure,
    task: Task,
    validator: Validator | None = None,
) -> Json:
    name, reason = f"{failure.step}.{name_of(agent)}{failure.suffix}", str(failure.error)
    if not flow.is_person(agent):
        flow.detour(failure.step, action, reason, name_of(agent))
        context = {**task.context, "failure": failure.to_json()}
        return await flow.call(agent, name, replace(task, context=context), validator=validator)
    flow.detour(failure.step, MANUAL_REVIEW, reason)
    offer = "Merge the changes and go on?" if failure.unmerged and not failure.proceed else "Go on?"
    answer = await flow.ctx.approve(
        f'"{failure.step}" needs a review: {clip(reason, 300)}. {offer}',
        data={"failure": failure.to_json()} | review_data(task, task.context),
        name=name,
        needs_person=True,
    )
    if answer.data is not None:
        return answer.data
    if failure.proceed:
        return await failure.proceed()
    if failure.unmerged:
        await flow.frame.run.services.merge_accepted_worktree(flow.ctx, failure.unmerged.call_key)
    return failure.result
