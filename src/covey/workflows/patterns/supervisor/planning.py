"""Gets a valid plan from the planner, and a person's approval if the workflow asks for it."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from graphlib import CycleError, TopologicalSorter

from covey.state.operation import given
from covey.types import bus
from covey.types.errors import ConfigError, CoveyError, StepError, unknown
from covey.types.values import Json, clip
from covey.workflows.flow import Flow
from covey.workflows.patterns.supervisor.roles import BadOutput, Plan, Subtask, ask, parse_as
from covey.workflows.patterns.supervisor.spec import SupervisorSpec, is_glob
from covey.workflows.step import name_of

ATTEMPTS = 3
BUILT_IN = "covey:"
_PROMPT = "Break the task in the input into subtasks, each for one of the workers listed there."
# With these errors the planner did answer, and may do better when told what was wrong.
_BAD_OUTPUT_KINDS = ("output", "max_output")


async def make_plan(flow: Flow, spec: SupervisorSpec) -> list[Subtask]:
    async def list_workers() -> dict[str, str]:
        return _available_workers(flow, spec)

    # Recorded as a step, so that adding an agent while the run waits does not change the prompt.
    workers = await flow.ctx.step("workers", list_workers, read_only=True)
    if not workers:
        raise ConfigError(f'"{flow.ctx.agent}": no agent matches its workers')
    subtasks = await _get_plan(flow, spec, workers)
    return await _ask_for_approval(flow, spec, workers, subtasks) if spec.approval else subtasks


def step_name(subtask: Subtask) -> str:
    """The id without dots, which mark the steps of a subtask's revisions and critiques."""
    return subtask.id.replace(".", "_")


def _available_workers(flow: Flow, spec: SupervisorSpec) -> dict[str, str]:
    """Descriptions by name. A glob omits the roles, supervisors and this workflow's callers."""
    services = flow.frame.run.services
    callers = (step.name for step in flow.frame.state.lineage() if step.action == "agent")
    excluded = {*map(name_of, spec.roles()), *callers}
    found = {}
    for worker in spec.workers:
        if not is_glob(worker):
            found[name_of(worker)] = services.agent(worker)
            continue
        for name, agent in sorted(services.agents.items()):
            supervises = isinstance(getattr(agent, "spec", None), SupervisorSpec)
            if fnmatchcase(name, worker) and name not in excluded and not supervises:
                found[name] = agent
    return {name: clip(agent.description, 1000) for name, agent in found.items()}


async def _get_plan(flow: Flow, spec: SupervisorSpec, workers: Mapping[str, str]) -> list[Subtask]:
    ctx, task, planner = flow.ctx, flow.task, name_of(spec.planner)
    input = {"task": task.prompt, "workers": workers, "max_subtasks": spec.max_subtasks}
    input |= given(input=task.input)
    last: dict[str, Json] = {}
    # A resume replays the recorded bad plans, so each resume adds `ATTEMPTS` new attempts.
    for attempt in range(1, ATTEMPTS * (1 + flow.frame.state.reopenings) + 1):
        prompt = _PROMPT + (f"\n\nYour last plan will not do: {last['problem']}" if last else "")
        ctx.publish(bus.TaskAssign(recipient=planner, attempt=attempt, prompt=prompt))
        planner_task = replace(task, prompt=prompt, input=input | given(last_attempt=last or None))
        try:
            plan = await ask(flow, spec.planner, Plan, f"plan-{attempt}", planner_task)
        except (StepError, BadOutput) as error:
            if error.kind not in _BAD_OUTPUT_KINDS:
                raise
            last = {"problem": str(error)}
        else:
            subtasks = _with_full_names(plan, workers)
            problem = " ".join(_plan_problems(subtasks, workers, spec.max_subtasks))
            last = {"problem": problem or None, "plan": plan.model_dump()}
        answer = {"result": last.get("plan"), "error": last["problem"], "attempt": attempt}
        ctx.publish(bus.Result(sender=planner, recipient=ctx.agent, **answer))
        if last["problem"] is None:
            return subtasks
    message = f'"{planner}" made no usable plan in {attempt} attempts. The last: {last["problem"]}'
    raise CoveyError(message, kind="plan")


async def _ask_for_approval(
    flow: Flow, spec: SupervisorSpec, workers: Collection[str], subtasks: list[Subtask]
) -> list[Subtask]:
    """The person may answer with their own plan, and is asked again if that plan is invalid."""
    question, data = "Carry out this plan?", Plan(subtasks=subtasks)
    while (
        edited := (await flow.ctx.approve(question, data=data, name="plan.gate")).data
    ) is not None:
        try:
            edited_plan = _with_full_names(parse_as(Plan, edited, "the answer"), workers)
            problem = " ".join(_plan_problems(edited_plan, workers, spec.max_subtasks))
        except BadOutput as error:
            problem = f"{error}."
        if not problem:
            return edited_plan
        question = f"That plan will not do: {problem} Carry out this one, or give another?"
    return subtasks


def _with_full_names(plan: Plan, workers: Collection[str]) -> list[Subtask]:
    """Expand `coder` to `covey:coder`, unless a worker is itself called `coder`."""
    short = {name.removeprefix(BUILT_IN): name for name in workers} | {n: n for n in workers}
    return [
        each.model_copy(update={"agent": short.get(each.agent, each.agent)})
        for each in plan.subtasks
    ]


def _plan_problems(subtasks: list[Subtask], workers: Collection[str], limit: int) -> Iterator[str]:
    if not 0 < len(subtasks) <= limit:
        yield f"It has {len(subtasks)} subtasks, and should have 1 to {limit}."
        return
    for name, count in Counter(map(step_name, subtasks)).items():
        if count > 1:
            yield f'{count} subtasks have the id "{name}".'
    needs = {each.id: each.depends_on for each in subtasks}
    for each in subtasks:
        if each.agent not in workers:
            yield f'Subtask "{each.id}" has an {unknown("agent", each.agent, workers)}'
        for other in each.depends_on:
            if other not in needs:
                yield f'Subtask "{each.id}" depends on an {unknown("id", other, needs)}'
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        yield f"The dependencies have a cycle: {' -> '.join(reversed(error.args[1]))}."
