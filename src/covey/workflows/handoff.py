"""Runs one step: checks the handoff rules before it, and validates its result after it."""

from dataclasses import replace
from functools import partial
from itertools import count

from covey.types.errors import CoveyError, Failure, Rejected, StepError
from covey.types.task import Task
from covey.types.values import Json
from covey.workflows.fallbacks import StepFailure, recover
from covey.workflows.flow import SKIPPED, Flow
from covey.workflows.step import Step, is_wait
from covey.workflows.validation import validate, validator_of


async def hand_over(flow: Flow, step: Step, name: str, task: Task) -> Json:
    """Run a step, unless a handoff rule skips it or sends it to the fallback."""
    proceed = partial(_call_and_validate, flow, step, name, task)
    for rule_name, rule in flow.spec.handoff_rules.items():
        sender, receiver = flow.spec.handoff_between(rule_name) or ("", "")
        if receiver != step.name or sender not in flow.results:
            continue
        if rule.fallback_if and flow.holds(rule.fallback_if, f"{rule_name}.fallback_if"):
            reason = f"{rule.fallback_if.text} holds"
        elif rule.skip_if and flow.holds(rule.skip_if, f"{rule_name}.skip_if"):
            flow.detour(name, "skipped", f"{rule_name}: {rule.skip_if.text} holds")
            return SKIPPED
        elif rule.proceed_if and not flow.holds(rule.proceed_if, f"{rule_name}.proceed_if"):
            reason = f"{rule.proceed_if.text} does not hold"
        else:
            continue
        error = CoveyError(f"{rule_name}: {reason}", kind="handoff")
        return await recover(flow, StepFailure(name, "agent_error", error, proceed=proceed), task)
    return await proceed()


async def _call_and_validate(flow: Flow, step: Step, name: str, task: Task) -> Json:
    """Call the step's agent. While its result fails validation, call it again with the reason."""
    spec, attempt_task = flow.spec, task
    is_agent = not (flow.is_person(step.agent) or is_wait(step.agent))
    validator = validator_of(spec) if is_agent and spec.validates_results() else None
    for round in count(1):
        # A retry after a failed validation is a new step, because the previous step has its result.
        key = name if round == 1 else f"{name}.round-{round}"
        call = partial(
            flow.call,
            step.agent,
            key,
            attempt_task,
            timeout=step.timeout,
            undo=step.undo,
            for_user=spec.returns_result_of(step),
            isolation=step.isolation,
        )
        try:
            checked = await validate(flow.frame, call, validator)
        except Rejected as rejection:
            flow.keep(name, SKIPPED if rejection.partial is None else rejection.partial)
            raise
        except StepError as error:
            failure = StepFailure.of(name, error)
            if is_wait(step.agent):  # A substitute needs the workflow's input, not the timeout.
                task = replace(task, input=flow.extras.get("item", flow.task.input))
            break
        result = checked.result
        if (problem := checked.failure) is None:
            return result
        if not _should_retry(flow, name, problem, round):
            invalid_result = CoveyError(f'"{name}": {problem}', kind=problem.kind)
            failure = StepFailure(name, "agent_error", invalid_result, result, checked.unmerged)
            break
        flow.detour(key, "retried", problem.message)
        feedback = f"Your last result, {name}, was not accepted: {problem}. Try again."
        prompt = f"{task.prompt}\n\n{feedback}".lstrip()
        attempt_task = replace(task, prompt=prompt, context={**task.context, name: result})
    return await recover(flow, failure, task)


def _should_retry(flow: Flow, name: str, problem: Failure, round: int) -> bool:
    if problem.kind == "low_confidence" and round < flow.spec.max_attempts():
        return True
    if flow.resume_retries and flow.spec.fallback_for(name, "agent_error") == "fail":
        flow.resume_retries -= 1
        return True
    return False
