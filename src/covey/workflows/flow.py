"""One run of a workflow: its results so far, and which of them each step receives."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, Final

from covey.execution.context import Context, call_target, frame_of
from covey.execution.protocols import Agent, Isolation, Validator
from covey.execution.scope import ALL_INPUTS, Inputs
from covey.execution.tool import Arguments, Group
from covey.types.errors import Rejected, StepError
from covey.types.outcome import Detour
from covey.types.shared import shared_if_large, without_copying
from covey.types.task import Task
from covey.types.values import Json, as_text, digest, plain
from covey.workflows.expression import Expression, render
from covey.workflows.namespace import Namespace
from covey.workflows.spec import ALL_RESULTS, MANUAL_REVIEW, TASK_NAMES, Spec, stem
from covey.workflows.step import Assignment, Step, is_wait

MAX_LISTED_INPUTS = 20

SKIPPED: Final[Any] = object()
"""Marks a step that has no result. `None` cannot do that, since it is a valid result."""

Body = Callable[["Flow"], Awaitable[Json]]
"""The work of a group, or of a fan-out's part. Returns its result, or `SKIPPED`."""


class Flow:
    """`call` and `group` apply no handoff rule or fallback. The functions in `running` do."""

    def __init__(self, spec: Spec, task: Task, ctx: Context) -> None:
        self.spec = spec
        self.task = task
        self.ctx = ctx
        self.frame = frame_of(ctx)
        self.earlier: Mapping[str, Json] = without_copying(task.context)
        self.own: dict[str, Json] = {}
        """The results of this flow's own steps."""
        self.extras: Mapping[str, Json] = {}
        """Names that the pattern adds, such as `round` and `item`."""
        self.split_after: str | None = None
        """For a part of a fan-out that has called no agent yet: the last step before the parts."""
        self.resume_retries = self.frame.state.reopenings
        """Extra attempts, one per resume, since a resume replays the result that failed the run."""

    @property
    def results(self) -> dict[str, Json]:
        return {**self.earlier, **self.own}

    def keep(self, name: str, result: Json) -> Json:
        """Store a step's result for later steps, and return the result."""
        if result is not SKIPPED:
            self.own[name] = shared_if_large(result)
        else:  # A result from the previous round is now stale.
            self.own.pop(name, None)
            self.earlier = {key: value for key, value in self.earlier.items() if key != name}
        return result

    def branch(self, ctx: Context | None = None) -> "Flow":
        """A new flow that sees the results so far, and does not add its own to this flow."""
        flow = Flow(self.spec, self.task, ctx or self.ctx)
        flow.earlier, flow.extras = self.results, self.extras
        return flow

    # Conditions.

    def namespace(self, **extras: Json) -> Namespace:
        results, spec = self.results, self.spec
        initial = results.get(spec.initial_step() or "")
        extras = {**self.extras, **extras}
        return Namespace(self.task, results, spec.names(), spec.conditions, extras, [initial])

    def holds(self, condition: Expression, about: str, **extras: Json) -> bool:
        decision = self.namespace(**extras).decide(condition, about)
        self.record_decision(**decision)
        return bool(decision["outcome"])

    def record_decision(self, about: str, rule: str, outcome: Json, values: Json) -> None:
        decision = {"about": about, "rule": rule, "outcome": outcome, "values": values}
        self.frame.note(f"decision-{digest(decision)}", decision, "decision")

    def detour(self, step: str, action: str, reason: str, to: str | None = None) -> None:
        detour = plain(Detour(f"{self.frame.key}/{step}", action, reason, to))
        self.frame.note(f"detour-{digest(detour)}", detour, "detour")

    # Steps.

    async def call(
        self,
        agent: Agent | str,
        name: str,
        task: Task,
        *,
        timeout: float | None = None,
        undo: str | None = None,
        for_user: bool = False,
        isolation: Isolation | None = None,
        validator: Validator | None = None,
    ) -> Json:
        """Call an agent under the retry policy, and return its result as JSON."""
        if self.is_person(agent):
            return await self._manual_review(name, task)
        if is_wait(agent):
            data = await agent.wait(self.ctx, name, task.input)
            return data if agent.key == "wait_for" else SKIPPED
        self.frame.scope = replace(
            self.frame.scope, shared_task=self.task, inputs=self._inputs(task), validator=validator
        )
        self.split_after = None
        outcome = await self.ctx.call(
            agent,
            task.prompt,
            input=task.input,
            files=task.files,
            context=task.context,
            history=task.history,
            name=name,
            timeout=timeout,
            undo=undo,
            for_user=for_user,
            isolation=isolation,
            retry=None if self._has_same_retry_policy(agent) else self.spec.retry_policy,
        )
        return plain(outcome.result)

    async def _manual_review(self, name: str, task: Task) -> Json:
        """`manual_review` as a step. Its result is the person's data, or else their approval."""
        answer = await self.ctx.approve(
            f"Review this case of {self.ctx.agent}.",
            data=review_data(task, task.context),
            name=name,
            needs_person=True,
        )
        approval = {"approved": True, "by": answer.by, "note": answer.note}
        return approval if answer.data is None else answer.data

    def _inputs(self, task: Task) -> Inputs:
        """Which steps' results are in `task`. The step gets only their taints."""
        state = self.frame.state
        if state.taint.sources == state.input_taint.sources:
            return ALL_INPUTS
        has_own_task = task.prompt in self._fixed_prompts and task.input in (None, self.task.input)
        if has_own_task and len(task.context) <= MAX_LISTED_INPUTS:
            given = without_copying(self.task.context).items()
            new = dict(each for each in without_copying(task.context).items() if each not in given)
            if all(k in state.children and state.children[k].value == v for k, v in new.items()):
                return Inputs(receives=tuple(new))
        return Inputs(split_after=self.split_after)

    @property
    def _fixed_prompts(self) -> list[str | None]:
        """The prompts that hold no step's result."""
        return ["", self.task.prompt, *(step.prompt for step in self.spec.steps())]

    def _has_same_retry_policy(self, agent: Agent | str) -> bool:
        """A nested workflow with this policy retries its steps, so attempts would multiply."""
        found = self.frame.run.services.agents.get(agent) if isinstance(agent, str) else agent
        inner = getattr(found, "spec", None)
        return isinstance(inner, Spec) and inner.retry_policy == self.spec.retry_policy

    def is_person(self, agent: Agent | str) -> bool:
        return agent == MANUAL_REVIEW and agent not in self.frame.run.services.agents

    def apply_assignment(self, assignment: Assignment, task: Task) -> Task:
        """`task` with the assignment's own prompt and input. May raise `ConditionError`."""
        if assignment.prompt is not None:
            task = replace(task, prompt=as_text(render(assignment.prompt, self.namespace())))
        if assignment.input is not None:
            task = replace(task, input=render(assignment.input, self.namespace()))
        return task

    def task_for(self, step: Step) -> Task:
        """The step's task, with every earlier result, or only what its `receives` lists."""
        spec, task, results = self.spec, self.task, self.results
        if (wanted := spec.receives(step)) is not None:
            if not any(each in wanted for each in TASK_NAMES):
                task = Task()
            if not any(each in wanted for each in ALL_RESULTS):
                own = {spec.step_called(each) for each in wanted}
                passed_in = {stem(each) for each in wanted if spec.step_called(each) is None}
                results = {k: v for k, v in results.items() if k in own or stem(k) in passed_in}
        return replace(task, input=self.extras.get("item", task.input), context=results)

    # Groups of steps: branches, phases and rounds.

    async def group(
        self, name: str, body: Body, task: Task, timeout: float | None = None, **extras: Json
    ) -> Json:
        """Run `body` as one recorded step, and adopt the results of the steps in it."""

        async def invoke(_: Arguments, ctx: Context) -> Json:
            inner = self.branch(ctx)
            inner.task, inner.extras = task, {**self.extras, **extras}
            inner.frame.partial = work = {"steps": inner.own}
            try:
                result = await body(inner)
            except Rejected as rejection:
                if rejection.step is None and rejection.partial is not None:
                    rejection.partial = work | {"result": [rejection.partial]}
                raise
            gone = [key for key in self.results if key not in inner.results]
            return work | {"gone": gone, "result": [] if result is SKIPPED else [result]}

        self.split_after = None
        group = Group(name=name, invoke=invoke, timeout=timeout)
        try:
            work = await call_target(self.frame.child(name), group, {})
        except StepError as error:
            work = error.partial if isinstance(error.partial, dict) else {}
            self._adopt(work.get("steps", {}))
            if "result" in work:  # The pattern's own partial result, such as a loop's draft.
                raise Rejected(str(error), partial=work["result"][0]) from error
            raise
        self._adopt(work["steps"])
        for key in work["gone"]:
            self.keep(key, SKIPPED)
        return next(iter(work["result"]), SKIPPED)

    def _adopt(self, results: Mapping[str, Json]) -> None:
        for name, result in results.items():
            self.keep(name, result)

    def group_timed_out(self, error: StepError) -> bool:
        """Whether a group failed by its own timeout, and did not just pass on a step's error."""
        group = self.frame.run.state.step(error.step or "")
        return group.action == "group" and group.timed_out


def review_data(task: Task, results: Mapping[str, Json]) -> Json:
    """The task and the results so far, as shown to the person who reviews or approves."""
    data = {"prompt": task.prompt, "input": task.input, "results": dict(results)}
    return {key: value for key, value in data.items() if value not in (None, "", {})}
