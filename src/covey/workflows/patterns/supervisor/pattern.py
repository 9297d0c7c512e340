"""Makes a plan, runs its subtasks, and has the reviewer judge the results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from covey.state.operation import given
from covey.types import bus
from covey.types.errors import CoveyError, Rejected, StepError
from covey.types.values import Json, digest
from covey.workflows.flow import Flow
from covey.workflows.patterns.supervisor.planning import make_plan, step_name
from covey.workflows.patterns.supervisor.roles import BadOutput, Review, ask
from covey.workflows.patterns.supervisor.spec import SupervisorSpec
from covey.workflows.patterns.supervisor.workers import SubtaskState, Workers
from covey.workflows.step import name_of
from covey.workflows.workflow import Workflow

_REPORT_KEYS = {"answer", "review_justification", "subtasks", "subtask_count", "correlation_id"}
_OUTAGES = ("model", "auth", "billing", "rate_limit", "call_timeout")
_REVIEWER_PROMPT = "Judge whether the subtasks in the input fulfil the task, and write the answer."


class Supervisor(Workflow[SupervisorSpec]):
    """Plans subtasks for workers, has a critic score each result, and has the whole reviewed."""

    pattern = "supervisor"
    spec_type = SupervisorSpec

    async def execute(self, flow: Flow) -> Json:
        task = flow.task
        if not (task.prompt.strip() or task.input is not None or task.files or task.context):
            raise CoveyError(f'"{self.name}" needs a task. Give it a prompt.', kind="input")
        workers = Workers(flow, self.spec, await make_plan(flow, self.spec))
        jobs = await workers.run()
        review = await self._review(flow, jobs)

        done = {id: job.result for id, job in jobs.items() if job.status == "completed"}
        if review.approved and not done:
            overruled = f"No subtask completed, though the reviewer said: {review.justification}"
            review = review.model_copy(update={"approved": False, "justification": overruled})
        report = {
            "task": task.prompt,
            "answer": review.answer,
            "approved": review.approved,
            "quality_score": review.quality_score,
            "review_justification": review.justification,
            "result": done,
            "subtask_count": len(jobs),
            "subtasks": {id: job.to_json() for id, job in jobs.items()},
            "correlation_id": flow.ctx.correlation_id,
        }
        outages = [job.error for job in jobs.values() if job.error and job.error.kind in _OUTAGES]
        if outages and not review.approved:  # A rejection is final; a failure can resume.
            message = f"the work is incomplete: {outages[0]}"
            raise StepError(message, kind=outages[0].kind, partial=report) from _as_cause(outages)
        self._announce(flow, jobs, review)
        if not review.approved:
            await workers.forget()
            raise Rejected(f"the work was not approved: {review.justification}", partial=report)
        return report

    def _announce(self, flow: Flow, jobs: Mapping[str, SubtaskState], review: Review) -> None:
        for job in jobs.values():
            if job.reason:
                flow.detour(step_name(job.subtask), job.status, job.reason)
        verdict = (bus.Approve if review.approved else bus.Reject)(
            sender=name_of(self.spec.reviewer),
            recipient=self.name,
            justification=review.justification,
            quality_score=review.quality_score,
        )
        flow.ctx.publish(verdict)

    async def _review(self, flow: Flow, jobs: Mapping[str, SubtaskState]) -> Review:
        reviewer, task = self.spec.reviewer, flow.task
        work = {id: job.to_json() | {"result": job.result} for id, job in jobs.items()}
        input = {"task": task.prompt, "subtasks": work} | given(input=task.input)
        review_task = replace(task, prompt=_REVIEWER_PROMPT, input=input)
        flow.ctx.publish(bus.TaskAssign(recipient=name_of(reviewer), prompt=_REVIEWER_PROMPT))
        # A resume can change a subtask's result, and different work needs a new review step.
        name = f"review-{digest(work, 4)}"
        resume_retries = flow.resume_retries
        while True:
            try:
                return await ask(flow, reviewer, Review, name, review_task)
            except BadOutput:
                if (resume_retries := resume_retries - 1) < 0:
                    raise
            except Rejected:
                raise
            except StepError as error:
                # The cause of the review's failure, such as an outage, may have hit subtasks too.
                errors = [error, *(job.error for job in jobs.values() if job.error)]
                message = f"the review failed: {error}"
                raise StepError(message, kind=error.kind) from _as_cause(errors)


def _as_cause(errors: Sequence[CoveyError]) -> Exception:
    """Groups `errors` as a cause. A resume retries every step that failed with one of them."""
    return ExceptionGroup("the failures to reopen", errors)


def answer_in(result: Json) -> Json:
    """The answer in a supervisor's report. Any other result is returned unchanged."""
    is_report = isinstance(result, dict) and result.keys() >= _REPORT_KEYS
    return result["answer"] if is_report else result
