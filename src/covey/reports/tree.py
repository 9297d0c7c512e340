"""A run's steps as data, for `covey show`."""

from dataclasses import asdict

from covey.execution import requests
from covey.execution.run_state import RunState
from covey.execution.screening import shown_value
from covey.execution.step_state import StepState
from covey.types import outcome
from covey.types.errors import ConfigError, NotFound, unknown
from covey.types.outcome import Status, iso
from covey.types.values import Json, decode


def find_step(state: RunState, wanted: str) -> StepState:
    """The step with this key, or the only step whose key ends with `wanted`."""
    steps = {key: step for key, step in state.steps.items() if key and step.status != "new"}
    if wanted in steps:
        return steps[wanted]
    endings = [key for key in steps if key.endswith(f"/{wanted}")]
    if len(endings) == 1:
        return steps[endings[0]]
    if endings:
        raise ConfigError(f'"{wanted}" could be any of: {", ".join(endings[:10])}')
    raise NotFound(f"run {state.started.run}: {unknown('step', wanted, steps)}")


def status_of(step: StepState, run: Status) -> str:
    """An open step takes its status from its run, unless the step waits."""
    if step.error:
        return outcome.status_of(step.error)
    if step.status != "open":
        return step.status
    if step.is_waiting or (run == "waiting" and any(map(_may_wait, (step, *step.walk())))):
        return "waiting"
    return {"running": "running", "cancelled": "cancelled"}.get(run, "interrupted")


def _may_wait(step: StepState) -> bool:
    return bool(step.is_waiting or (step.adopted and step.status == "open"))


def summary(step: StepState, run: Status) -> Json:
    """A step and its descendants, without inputs and results."""
    return facts(step, run) | {"steps": [summary(each, run) for each in step.children.values()]}


def detail(step: StepState, run: Status, *, include_unchecked: bool = True) -> Json:
    """One step, with exactly what went in and what came out. See also `shown_value`."""
    value = shown_value(step, include_unchecked=include_unchecked)
    if step.action == "model":
        exchange = {"request": requests.exact(step), "reply": value}
    else:
        exchange = {"input": step.exact_input, "result": value}
        if step.changed_input is not None and step.action != "agent":  # A hook may have masked it.
            exchange["original_input"] = step.input
    more = {
        "definition": step.definition and decode(step.definition),
        "attempts": [
            {"model": each.model, "max_output": each.max_output, "usage": each.usage.to_json()}
            for each in step.attempts
        ],
        "retries": [asdict(failure) for failure in step.retries],
        "approvals": [asked.to_json() | {"answer": asdict(said)} for asked, said in step.answers]
        + ([step.asking.to_json() | {"answer": None}] if step.asking else []),
        "wait": step.wait and step.wait.to_json(),
        "notes": step.notes,
        "traceback": step.traceback,
    }
    return facts(step, run) | exchange | {key: value for key, value in more.items() if value}


def facts(step: StepState, run: Status) -> dict[str, Json]:
    return {
        "key": step.key,
        "action": step.action,
        "name": step.attempts[-1].model if step.attempts else step.name,
        "status": status_of(step, run),
        "error": step.error and asdict(step.error),
        "started_at": iso(step.started_at),
        "seconds": None if step.ended_at is None else round(step.ended_at - step.started_at, 3),
        "usage": step.usage.to_json(),
    } | ({"run": step.adopted.child} if step.adopted else {})
