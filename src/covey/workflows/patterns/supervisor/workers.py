"""Runs a plan. Each subtask starts after its dependencies, and the critic checks its result."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from covey.journal.boards import OF_A_RUN
from covey.state.operation import given
from covey.types import bus
from covey.types.errors import CoveyError, StepError
from covey.types.task import Task
from covey.types.values import Json
from covey.workflows.flow import SKIPPED, Flow
from covey.workflows.handoff import hand_over
from covey.workflows.patterns.supervisor.planning import step_name
from covey.workflows.patterns.supervisor.roles import Critique, Subtask, ask
from covey.workflows.patterns.supervisor.spec import SupervisorSpec
from covey.workflows.step import Step, name_of

_CRITIC_PROMPT = "Score the result in the input against its subtask, and give your verdict."


@dataclass(slots=True)
class SubtaskState:
    """A subtask and its progress."""

    subtask: Subtask
    status: Literal["completed", "failed", "skipped"] = "skipped"
    reason: str | None = None
    attempts: int = 0
    result: Json = None
    """The result of the last attempt, even if the critic did not approve it."""
    critique: Critique | None = None
    error: CoveyError | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def to_json(self) -> Json:
        scores = self.critique and self.critique.model_dump(exclude={"feedback", "verdict"})
        return self.subtask.model_dump(exclude={"id"}) | {
            "status": self.status,
            "attempts": self.attempts,
            "scores": scores,
            "reason": self.reason,
        }


class Workers:
    def __init__(self, flow: Flow, spec: SupervisorSpec, subtasks: Sequence[Subtask]) -> None:
        self._flow, self._ctx, self._spec = flow, flow.ctx, spec
        self._jobs = {each.id: SubtaskState(each) for each in subtasks}
        self._workers = {name_of(each): each for each in spec.workers}
        self._semaphore = asyncio.Semaphore(spec.concurrency)
        # The rows of a batch and the cases of an evaluation must not learn from one another.
        self._remembers = spec.remember and flow.frame.run.state.started.parent is None
        self._memory_prefix = f"{OF_A_RUN}{flow.ctx.key}/"

    async def run(self) -> dict[str, SubtaskState]:
        async with asyncio.TaskGroup() as group:
            for job in self._jobs.values():
                group.create_task(self._execute(job))
        return self._jobs

    async def _execute(self, job: SubtaskState) -> None:
        upstream = [self._jobs[id] for id in job.subtask.depends_on]
        for other in upstream:
            await other.ended.wait()
        if incomplete := [other.subtask.id for other in upstream if other.status != "completed"]:
            job.reason = f"it depends on {', '.join(incomplete)}, which did not complete"
        else:
            results = {other.subtask.id: other.result for other in upstream}
            try:
                async with self._semaphore:
                    await self._attempt_and_revise(job, results)
            except CoveyError as error:
                job.status, job.reason, job.error = "failed", str(error), error
        if job.status == "completed":
            self._flow.keep(job.subtask.id, job.result)
            await self._remember(job)  # First, since dependent subtasks may search the memory.
        job.ended.set()

    async def _attempt_and_revise(self, job: SubtaskState, results: dict[str, Json]) -> None:
        subtask, parent_task = job.subtask, self._flow.task
        context = {**parent_task.context, **results}
        task = first = Task(subtask.description, parent_task.input, parent_task.files, context)
        for job.attempts in range(1, self._spec.max_revisions + 2):
            if (result := await self._attempt(job, task)) is SKIPPED:
                job.reason = "its agent failed, and the fallback is skip_agent"
                return
            job.result, job.critique = result, None
            critique = job.critique = await self._critique(job, first)
            if critique.verdict != "REVISE":
                break
            feedback = f"Your last result, {subtask.id}, needs revising: {critique.feedback}"
            context = {**first.context, subtask.id: result}
            task = replace(first, prompt=f"{first.prompt}\n\n{feedback}", context=context)
        job.status = "completed" if critique.verdict == "APPROVE" else "failed"
        job.reason = {
            "REJECT": f"the critic rejected it: {critique.feedback}",
            "REVISE": f"it still needs revising after attempt {job.attempts}: {critique.feedback}",
        }.get(critique.verdict)

    async def _attempt(self, job: SubtaskState, task: Task) -> Json:
        worker, name = job.subtask.agent, step_name(job.subtask)
        fields: Json = {"subtask": job.subtask.id, "attempt": job.attempts}
        self._ctx.publish(bus.TaskAssign(recipient=worker, prompt=task.prompt, **fields))
        fields |= {"sender": worker, "recipient": self._ctx.agent}
        step = Step(agent=self._workers.get(worker, worker), name=name)
        name += f".revision-{job.attempts - 1}" * (job.attempts > 1)
        try:
            result = await hand_over(self._flow, step, name, task)
        except CoveyError as error:
            self._ctx.publish(bus.Result(error=str(error), **fields))
            raise
        self._ctx.publish(bus.Result(result=None if result is SKIPPED else result, **fields))
        return result

    async def _critique(self, job: SubtaskState, task: Task) -> Critique:
        critic, subtask = name_of(self._spec.critic), job.subtask
        fields: Json = {"subtask": subtask.id, "attempt": job.attempts}
        self._ctx.publish(bus.TaskAssign(recipient=critic, prompt=_CRITIC_PROMPT, **fields))
        input = {
            "task": self._flow.task.prompt,
            "subtask": subtask.description,
            "result": job.result,
            "attempt": job.attempts,
        } | given(input=task.input)
        critic_task = replace(task, prompt=_CRITIC_PROMPT, input=input)
        name = f"{step_name(subtask)}.critique-{job.attempts}"
        try:
            critique = await ask(self._flow, self._spec.critic, Critique, name, critic_task)
        except CoveyError as error:
            raise StepError(f"it could not be checked: {error}", kind=error.kind) from error
        feedback_fields = fields | critique.model_dump()
        self._ctx.publish(bus.Feedback(sender=critic, recipient=self._ctx.agent, **feedback_fields))
        return critique

    async def _remember(self, job: SubtaskState) -> None:
        if self._remembers:
            memory = {"subtask": job.subtask.description, "result": job.result}
            with contextlib.suppress(StepError):  # Denied or too large. The result still counts.
                await self._ctx.memory.put(self._memory_prefix + job.subtask.id, memory)

    async def forget(self) -> None:
        if self._remembers:
            with contextlib.suppress(StepError):
                await self._ctx.memory.clear(self._memory_prefix)
