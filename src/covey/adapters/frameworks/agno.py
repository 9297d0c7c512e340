"""Agno's agents, teams and workflows."""

import asyncio
import uuid
from collections.abc import Mapping
from contextlib import aclosing
from copy import copy
from typing import Any

from agno.agent import Agent
from agno.media import File, Image
from agno.models.message import Message
from agno.run.agent import RunOutput
from agno.run.base import RunStatus
from agno.run.team import TeamRunOutput
from agno.team import Team
from agno.workflow import Workflow

from covey.adapters.base import BuiltIn, Pause, Question
from covey.adapters.job import Job
from covey.adapters.task_parts import MODEL_FILES
from covey.adapters.tool_calls import has_hosted_tools, question_about
from covey.types.errors import CoveyError


class AgnoAdapter(BuiltIn):
    file_kinds = MODEL_FILES

    async def run(self, target: Any, job: Job) -> object:
        job.may_have_effects = not _reports_tool_calls(target)
        deps = job.ctx.deps
        options = {
            "stream": True,
            "stream_events": True,
            "user_id": job.ctx.user,
            "dependencies": dict(deps) if isinstance(deps, Mapping) else None,
        }
        # Agno keys its memory by session id, and writes defaults onto the object that it runs.
        runner, session = copy(target), str(uuid.uuid4())
        if isinstance(target, Workflow):
            events = runner.arun(
                job.text, additional_data=job.values, session_id=session, **_media(job), **options
            )
            return _workflow_result(await _consume(events, job), job)
        if job.state is None:
            events = runner.arun(
                _input(job), session_id=session, yield_run_output=True, **_media(job), **options
            )
        else:
            paused = _apply_answers(TeamRunOutput if isinstance(target, Team) else RunOutput, job)
            events = runner.acontinue_run(
                paused,
                requirements=paused.requirements,
                session_id=paused.session_id,
                yield_run_output=True,
                **options,
            )
        return _result(target, await _consume(events, job), job)


def _reports_tool_calls(target: Any) -> bool:
    """A workflow's steps are code. A tool given as a dict is hosted, and a factory may make one."""
    if type(target) not in (Agent, Team) or target.reasoning_agent or callable(target.tools):
        return False
    hosted = any(isinstance(tool, dict) for tool in target.tools or ())
    return not (hosted or has_hosted_tools(target.model))


def _input(job: Job) -> Any:
    if not job.history:
        return job.text
    turns = [Message(**turn) for turn in job.history]
    return [*turns, Message(role="user", content=job.text, **_media(job))]


def _media(job: Job) -> dict[str, Any]:
    images = [Image(content=f.data, mime_type=f.media_type) for f in job.media if f.is_image]
    pdfs = [
        File(content=f.data, mime_type=f.media_type, filename=f.name)
        for f in job.media
        if not f.is_image
    ]
    return {"images": images or None, "files": pdfs or None}


async def _consume(events: Any, job: Job) -> Any:
    """The run's output. Agno reports most failures as events, and does not raise them."""
    output, problem = None, "it ended with no output"
    async with aclosing(events):
        async for event in events:
            kind = getattr(event, "event", "").removeprefix("Team")
            if isinstance(event, RunOutput | TeamRunOutput):
                output = event
            elif kind == "WorkflowCompleted":
                output = event.run_output
            elif kind == "ToolCallStarted":
                job.may_have_effects = True
            elif kind == "ModelRequestCompleted":
                _report_usage(event, job)
            elif kind == "RunContent" and not event.parent_run_id:
                job.say(event.reasoning_content or "", thinking=True)
                job.say(event.content if isinstance(event.content, str) else "")
            elif kind in ("RunError", "WorkflowError"):
                problem = getattr(event, "error", None) or event.content
            elif kind in ("WorkflowPaused", "StepPaused", "StepExecutorPaused", "RouterPaused"):
                problem = "it waits for a person, and covey cannot resume an Agno Workflow"
    if (task := asyncio.current_task()) and task.cancelling():  # Agno may have swallowed it.
        raise asyncio.CancelledError
    if output is None or output.status == RunStatus.error:
        raise CoveyError(f'"{job.ctx.agent}" failed: {problem}')
    if output.status == RunStatus.cancelled:
        raise CoveyError(f'"{job.ctx.agent}" was cancelled within Agno')
    return output


def _report_usage(event: Any, job: Job) -> None:
    read, written = event.cache_read_tokens or 0, event.cache_write_tokens or 0
    uncounted = read + written if "Anthropic" in (event.model_provider or "") else 0
    job.used(
        (event.input_tokens or 0) + uncounted,
        event.output_tokens,
        model=event.model,
        cached_tokens=read,
        cache_write_tokens=written,
    )


def _result(target: Any, output: Any, job: Job) -> object:
    if output.is_paused:
        return Pause(output.to_dict(), _questions(output, job))
    if target.output_schema and target.parse_response and isinstance(output.content, str):
        message = f'the answer of "{job.ctx.agent}" does not match its output_schema'
        raise CoveyError(message, kind="output", partial=output.content)
    return output.content


def _questions(output: Any, job: Job) -> dict[str, Question]:
    waiting = output.active_requirements
    if not waiting or not all(each.needs_confirmation for each in waiting):
        raise CoveyError(
            f'"{job.ctx.agent}" waits for user input or for a tool to be run elsewhere. Of '
            "Agno's pauses, covey answers only requires_confirmation."
        )
    calls = {each.id: each.tool_execution for each in waiting}
    return {
        key: question_about(call.tool_name, call.tool_args or {}) for key, call in calls.items()
    }


def _apply_answers(kind: Any, job: Job) -> Any:
    paused = kind.from_dict(job.state)
    waiting = paused.active_requirements
    for requirement in waiting:
        answer = job.answers[requirement.id]
        if answer.arguments is not None:
            requirement.tool_execution.tool_args = answer.arguments
        if answer.approved:
            requirement.confirm()
        else:
            requirement.reject(answer.verdict)
    # Before it became JSON, a requirement and the run's list of tools shared one object.
    decided = {each.tool_execution.tool_call_id: each.tool_execution for each in waiting}
    paused.tools = [decided.get(each.tool_call_id, each) for each in paused.tools or []]
    return paused


def _workflow_result(output: Any, job: Job) -> object:
    """Raise if a step failed. By default, Agno continues and reports the workflow as completed."""
    for result in output.step_results:
        for each in result if isinstance(result, list) else [result]:
            # Only this text identifies a step that has `skip_on_failure`.
            if not each.success and not str(each.content).endswith("failed but skipped"):
                problem = each.error or each.content
                raise CoveyError(f'"{job.ctx.agent}" failed at "{each.step_name}": {problem}')
    return output.content
