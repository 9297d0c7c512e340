"""Fallbacks: what takes a step's place when it fails, or when its result will not do."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Final, Literal, Self

from covey.execution.protocols import Agent
from covey.types.errors import CoveyError, Failure, Rejected, StepError
from covey.types.task import Task
from covey.types.values import Json, as_text, clip
from covey.workflows.spec import MANUAL_REVIEW
from covey.workflows.step import name_of

if TYPE_CHECKING:
    from covey.workflows.flow import Flow

SKIPPED: Final[Any] = object()
"""In the place of a result, since `None` can be one."""

_TIMEOUTS = ("timeout", "call_timeout")
_OF_THE_WORKFLOW = ("config", "depth", "condition", "no_route", "consensus")


@dataclass(frozen=True, slots=True)
class StepFailure:
    step: str
    kind: Literal["agent_timeout", "agent_error", "orchestration_error"]
    error: CoveyError
    result: Json = SKIPPED
    """The result that would not do, which a person may yet accept."""
    go_on: Callable[[], Awaitable[Json]] | None = None
    """Runs the step after all, if a rule held it back and a person overrules that."""
    occasion: str = ""
    """Tells the troubles of one step apart in the keys of its stand-ins, if it can have several."""

    @classmethod
    def of(cls, step: str, error: CoveyError) -> Self:
        if error.kind in _OF_THE_WORKFLOW:
            return cls(step, "orchestration_error", error)
        return cls(step, "agent_timeout" if error.kind in _TIMEOUTS else "agent_error", error)

    def to_json(self) -> Json:
        data = {"step": self.step, "kind": self.error.kind, "message": str(self.error)}
        result = self.error.partial if self.result is SKIPPED else self.result
        return data if result is None else data | {"result": result}


def doubt_about(result: Json, threshold: float) -> Failure | None:
    """Why a result should not be handed on, if it says so itself."""
    if not isinstance(result, dict):
        return None
    if isinstance(status := result.get("status"), str) and status.upper() == "FAILED":
        return Failure("validation", f"its status is {status}")
    confidence = result.get("confidence")
    if confidence is None:
        return None
    if type(confidence) not in (int, float) or not 0 <= confidence <= 1:
        shown = clip(as_text(confidence), 40)
        return Failure(
            "low_confidence", f"its confidence should be a number from 0 to 1, not {shown}"
        )
    if confidence < threshold:
        return Failure("low_confidence", f"its confidence of {confidence:g} is below {threshold:g}")
    return None


async def recover(flow: "Flow", failure: StepFailure, task: Task) -> Json:
    """Apply the workflow's fallback, and return what stands for the step's result.

    Call it outside `except`. A stand-in's failure would be chained to the one that it handles, and
    a resume would reopen both.
    """
    remedy = flow.spec.remedy(failure.step, failure.kind)
    if remedy == "fail":
        raise failure.error
    if isinstance(failure.error, StepError):
        flow.frame.handled(failure.error)
    if remedy == "skip_agent":
        flow.detour(failure.step, "skipped", str(failure.error))
        return SKIPPED
    if remedy == "escalate":
        return await climb(flow, failure, task, flow.spec.rungs_to_a_person(failure.step))
    return await _hand_to(remedy, "fell_back", flow, failure, task)


async def climb(
    flow: "Flow", failure: StepFailure, task: Task, rungs: Sequence[Agent | str]
) -> Json:
    """Offer the step to each of `rungs` until one gives a sound result. Raises the last trouble."""
    for rung in rungs:
        try:
            result = await _hand_to(rung, "escalated", flow, failure, task)
        except Rejected:
            raise
        except StepError as error:
            failure = replace(failure, error=error)
            continue
        doubt = doubt_about(result, flow.spec.confidence_threshold)
        if doubt is None or flow.is_person(rung):
            return result
        doubted = CoveyError(f'"{name_of(rung)}": {doubt}', kind=doubt.kind)
        failure = replace(failure, error=doubted, result=result)
    raise failure.error


async def review(flow: "Flow", name: str, task: Task) -> Json:
    """`manual_review` as a step. Its result is the person's data, or else their approval."""
    answer = await flow.ctx.approve(
        f"Review this case of {flow.ctx.agent}.",
        data=case_of(task, task.context),
        name=name,
        needs_person=True,
    )
    approval = {"approved": True, "by": answer.by, "note": answer.note}
    return approval if answer.data is None else answer.data


async def _hand_to(
    agent: Agent | str, action: str, flow: "Flow", failure: StepFailure, task: Task
) -> Json:
    name, reason = f"{failure.step}.{name_of(agent)}{failure.occasion}", str(failure.error)
    if not flow.is_person(agent):
        flow.detour(failure.step, action, reason, name_of(agent))
        context = {**task.context, "failure": failure.to_json()}
        return await flow.call(agent, name, replace(task, context=context))
    flow.detour(failure.step, MANUAL_REVIEW, reason)
    answer = await flow.ctx.approve(
        f'"{failure.step}" needs a review: {clip(reason, 300)}. Go on?',
        data={"failure": failure.to_json()} | case_of(task, task.context),
        name=name,
        needs_person=True,
    )
    if answer.data is not None:
        return answer.data
    return await failure.go_on() if failure.go_on else failure.result


def case_of(task: Task, results: Mapping[str, Json]) -> Json:
    """What a person is shown."""
    shown = {"prompt": task.prompt, "input": task.input, "results": dict(results)}
    return {key: value for key, value in shown.items() if value not in (None, "", {})}
