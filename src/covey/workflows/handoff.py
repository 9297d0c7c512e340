"""Around one step: the rules that may hold it back, and the check of its result."""

from dataclasses import replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

from covey.types.errors import CoveyError, Failure, Rejected, StepError
from covey.types.task import Task
from covey.types.values import Json
from covey.workflows.fallbacks import SKIPPED, StepFailure, doubt_about, recover
from covey.workflows.step import Step

if TYPE_CHECKING:
    from covey.workflows.flow import Flow


async def hand_over(flow: "Flow", step: Step, name: str, task: Task) -> Json:
    """Run a step, unless a handoff rule skips it or sends it to the fallback."""
    go_on = partial(_validated, flow, step, name, task)
    for written, rule in flow.spec.handoff_rules.items():
        sender, receiver = flow.spec.handoff_between(written) or ("", "")
        if receiver != step.name or sender not in flow.results:
            continue
        if rule.fallback_if and flow.holds(rule.fallback_if, f"{written}.fallback_if"):
            reason = f"{rule.fallback_if.text} holds"
        elif rule.skip_if and flow.holds(rule.skip_if, f"{written}.skip_if"):
            flow.detour(name, "skipped", f"{written}: {rule.skip_if.text} holds")
            return SKIPPED
        elif rule.proceed_if and not flow.holds(rule.proceed_if, f"{written}.proceed_if"):
            reason = f"{rule.proceed_if.text} does not hold"
        else:
            continue
        error = CoveyError(f"{written}: {reason}", kind="handoff")
        return await recover(flow, StepFailure(name, "agent_error", error, go_on=go_on), task)
    return await go_on()


async def _validated(flow: "Flow", step: Step, name: str, task: Task) -> Json:
    """Call the step's agent, and again with the reason while its result is in doubt."""
    spec, asked = flow.spec, task
    for round in count(1):
        # A retry for quality is a new step: the old one did complete.
        key = name if round == 1 else f"{name}.round-{round}"
        try:
            result = await flow.call(step.agent, key, asked, step.timeout)
        except Rejected as rejection:
            flow.keep(name, SKIPPED if rejection.partial is None else rejection.partial)
            raise
        except StepError as error:
            failure = StepFailure.of(name, error)
            break
        if flow.is_person(step.agent) or not spec.validates(step):
            return result
        if (doubt := doubt_about(result, spec.confidence_threshold)) is None:
            return result
        if not _asks_again(flow, name, doubt, round):
            doubted = CoveyError(f'"{name}": {doubt}', kind=doubt.kind)
            failure = StepFailure(name, "agent_error", doubted, result)
            break
        flow.detour(key, "retried", doubt.message)
        feedback = f"Your last result, {name}, was not accepted: {doubt}. Try again."
        prompt = f"{task.prompt}\n\n{feedback}".lstrip()
        asked = replace(task, prompt=prompt, context={**task.context, name: result})
    return await recover(flow, failure, task)


def _asks_again(flow: "Flow", name: str, doubt: Failure, round: int) -> bool:
    if doubt.kind == "low_confidence" and round < flow.spec.rounds():
        return True
    if flow.second_chances and flow.spec.remedy(name, "agent_error") == "fail":
        flow.second_chances -= 1
        return True
    return False
