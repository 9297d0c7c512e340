"""Agents, workflows and apps of Google's Agent Development Kit."""

import asyncio
from contextlib import aclosing
from typing import Any

from google.adk.agents import LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.agents.run_config import RunConfig, StreamingMode, ToolThreadPoolConfig
from google.adk.apps import App
from google.adk.events import Event
from google.adk.plugins import BasePlugin
from google.adk.runners import InMemoryRunner
from google.adk.utils._schema_utils import validate_schema
from google.genai import types

from covey.adapters.base import BuiltIn, Pause, Question
from covey.adapters.job import Job
from covey.adapters.task_parts import MODEL_FILES
from covey.types.errors import CoveyError
from covey.types.values import as_text

_CONFIRM = "adk_request_confirmation"


class ADKAdapter(BuiltIn):
    file_kinds = MODEL_FILES

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # Closing a runner closes its agent's toolsets, which other calls may be using.
        self._unclosed: dict[asyncio.AbstractEventLoop, dict[int, Any]] = {}

    async def shutdown(self) -> None:
        for runner in self._unclosed.pop(asyncio.get_running_loop(), {}).values():
            await runner.close()

    async def run(self, target: Any, job: Job) -> object:
        job.may_have_effects = False
        app = target if isinstance(target, App) else App(name="covey", root_agent=target)
        unclosed = self._unclosed.setdefault(asyncio.get_running_loop(), {})
        if id(target) not in unclosed:
            unclosed[id(target)] = InMemoryRunner(app=app)
        plugins = [_Observer(job), *app.plugins]
        runner = InMemoryRunner(app=app.model_copy(update={"plugins": plugins}))
        sessions = runner.session_service
        owner = {"app_name": app.name, "user_id": job.ctx.user or "user"}
        session = await sessions.create_session(**owner, state=job.values)
        for event in _earlier_events(app.root_agent, job):
            await sessions.append_event(session, event)

        job.may_have_effects = _runs_code(app.root_agent)
        stream = runner.run_async(
            user_id=session.user_id,
            session_id=session.id,
            new_message=_message(job),
            run_config=RunConfig(
                streaming_mode=StreamingMode.SSE, tool_thread_pool_config=ToolThreadPoolConfig()
            ),
        )
        events = await _consume(stream, job)
        if questions := _questions(events, job):
            session = await sessions.get_session(**owner, session_id=session.id)
            saved = [each.model_dump(mode="json", exclude_none=True) for each in session.events]
            return Pause(saved, questions)
        return _result(app.root_agent, events, job)


def _earlier_events(agent: Any, job: Job) -> list[Any]:
    if job.state is not None:
        return [Event.model_validate_json(as_text(each)) for each in job.state]
    kinds = {"user": ("user", types.UserContent), "assistant": (agent.name, types.ModelContent)}
    turns = [(*kinds[turn["role"]], turn["content"]) for turn in job.history]
    return [Event(author=author, content=kind(text)) for author, kind, text in turns]


def _message(job: Job) -> Any:
    if job.state is None:
        parts = [types.Part(text=job.text)]
        parts += [types.Part.from_bytes(data=f.data, mime_type=f.media_type) for f in job.media]
    else:
        parts = []
        for key, answer in job.answers.items():
            verdict = {"confirmed": answer.approved, "payload": answer.data}
            response = types.FunctionResponse(id=key, name=_CONFIRM, response=verdict)
            parts.append(types.Part(function_response=response))
    return types.Content(role="user", parts=parts)


async def _consume(stream: Any, job: Job) -> list[Any]:
    events = []
    async with aclosing(stream):
        async for event in stream:
            if not event.partial:
                events.append(event)
                continue
            for part in _parts(event):
                job.say(part.text or "", thinking=bool(part.thought))
    return events


def _questions(events: list[Any], job: Job) -> dict[str, Question]:
    questions = {}
    answered = {each.id for event in events for each in event.get_function_responses()}
    for event in events:
        for call in event.get_function_calls():
            if call.name == _CONFIRM:
                # With no `tool`, nobody can correct the arguments, which ADK would ignore.
                pending = call.args["originalFunctionCall"]
                questions[call.id] = Question(f"Allow {pending['name']}?", pending.get("args", {}))
            elif call.id in (event.long_running_tool_ids or set()) - answered:
                raise CoveyError(
                    f'"{job.ctx.agent}" waits for the result of {call.name}. Of ADK\'s pauses, '
                    "covey answers only tool confirmations."
                )
    return questions


def _result(root: Any, events: list[Any], job: Job) -> object:
    # Read from the end: a retry or a later agent may have recovered from an earlier error.
    for event in reversed(events):
        text = "".join(part.text or "" for part in _parts(event) if not part.thought)
        if event.error_code:
            problem = f"{event.error_code} {event.error_message or ''}".strip()
            raise CoveyError(f'"{job.ctx.agent}" failed: {problem}', partial=text or None)
        if event.output is not None:
            return event.output
        if not event.is_final_response():
            continue
        if text:
            author = root.find_agent(event.author) if hasattr(root, "find_agent") else None
            schema = getattr(author, "output_schema", None)
            return validate_schema(schema, text) if schema else text
        responses = [each for each in event.get_function_responses() if each.name != "exit_loop"]
        if responses:
            return responses[-1].response
    raise CoveyError(f'"{job.ctx.agent}" ended with no answer')


def _parts(event: Any) -> list[Any]:
    return (event.content and event.content.parts) or []


def _runs_code(agent: Any) -> bool:
    """Workflows, custom agents and code executors act without calling a tool."""
    if type(agent) not in (LlmAgent, LoopAgent, ParallelAgent, SequentialAgent):
        return True
    return bool(getattr(agent, "code_executor", None)) or any(map(_runs_code, agent.sub_agents))


class _Observer(BasePlugin):
    """Reports usage and effects. Unlike events, a plugin also sees agents that run as tools."""

    def __init__(self, job: Job) -> None:
        super().__init__(name="covey_observer")
        self._job = job
        self._models: dict[str, str] = {}

    async def before_model_callback(self, *, callback_context: Any, llm_request: Any) -> None:
        self._models[callback_context.agent_name] = llm_request.model  # Some responses omit it.
        # The provider runs any tool that is not a function.
        for tool in llm_request.config.tools or ():
            if not getattr(tool, "function_declarations", None):
                self._job.may_have_effects = True

    async def before_tool_callback(self, **_: Any) -> None:
        self._job.may_have_effects = True

    async def after_model_callback(self, *, callback_context: Any, llm_response: Any) -> None:
        if (usage := llm_response.usage_metadata) and not llm_response.partial:
            self._job.used(
                usage.prompt_token_count,
                _output_tokens(usage),
                model=llm_response.model_version or self._models.get(callback_context.agent_name),
                cached_tokens=usage.cached_content_token_count,
            )


def _output_tokens(usage: Any) -> int:
    """Gemini counts thinking tokens separately. Other models include them in the answer's count."""
    if usage.total_token_count and usage.prompt_token_count:
        return int(usage.total_token_count - usage.prompt_token_count)
    return int(usage.candidates_token_count or 0)
