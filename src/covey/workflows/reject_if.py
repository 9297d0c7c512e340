"""The `reject_if` option of a run, which applies to the result of any kind of agent."""

from collections.abc import Mapping
from dataclasses import replace

from covey.execution.frame import Frame
from covey.execution.protocols import Agent, traits_of
from covey.execution.step_state import StepState
from covey.execution.typed_results import with_validated_json
from covey.types.defaults import with_defaults
from covey.types.errors import Failure
from covey.types.outcome import Outcome
from covey.types.task import Task
from covey.types.values import Json, digest
from covey.workflows.expression import ConditionError, Expression
from covey.workflows.namespace import Namespace
from covey.workflows.workflow import RESULTS, Workflow


def apply_reject_if(outcome: Outcome, condition: str, task: Task, top: Frame) -> Outcome:
    """If `condition` cannot be evaluated, the run fails, and can resume with a corrected one."""
    root = top.run.state.root
    assert root is not None
    agent = top.run.services.agent(root.name, root.definition)
    result = with_validated_json(outcome, agent).result
    task = replace(task, input=with_defaults(task.input, traits_of(agent).input_schema))
    conditions = agent.spec.conditions if isinstance(agent, Workflow) else {}
    results = _results(root, top.run.services.agents)
    namespace = Namespace(task, results, (), conditions, {"result": result}, [result])
    try:
        decision = namespace.decide(Expression.parse(condition), "reject_if")
    except ConditionError as error:
        failure = Failure(error.kind, f"reject_if: {error}")
        return replace(outcome, status="failed", result=result, error=failure)
    top.note(f"decision-{digest(decision)}", decision, "decision")
    if decision["outcome"]:
        rejection = Failure("rejected", f"reject_if: {condition} holds")
        return replace(outcome, status="rejected", result=result, error=rejection)
    return outcome


def _results(root: StepState, agents: Mapping[str, Agent]) -> dict[str, Json]:
    """The results of a workflow's steps, or of the agent calls that any other agent made."""
    if root.notes and RESULTS in root.notes:
        return dict(root.notes[RESULTS])
    results = {}
    for name, step in root.children.items():
        if step.action == "agent" and step.status == "completed":
            outcome: Outcome = Outcome("", "completed", step.value)
            results[name] = with_validated_json(outcome, agents.get(step.name)).result
    return results
