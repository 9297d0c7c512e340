"""The OpenAI Agents SDK. Tool calls that need approval are a pause."""

import asyncio
from typing import Any

from agents import FunctionTool, ModelSettings, RunConfig, RunHooks, Runner, RunState

from covey.adapters.base import BuiltIn, Pause
from covey.adapters.job import Job
from covey.adapters.task_parts import MODEL_FILES
from covey.adapters.tool_calls import (
    correction_text,
    has_hosted_tools,
    question_about,
    rejection_text,
)
from covey.adapters.usage_counter import Counts, UsageCounter
from covey.execution.context import frame_of
from covey.models.responses import file_part
from covey.types.values import Json, decode, plain

_THINKING = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


class OpenAIAgentsAdapter(BuiltIn):
    file_kinds = MODEL_FILES

    async def run(self, target: Any, job: Job) -> object:
        # Over Chat Completions, the SDK asks only OpenAI's own server for a stream's usage.
        settings = ModelSettings(include_usage=target.model_settings.include_usage is not False)
        job.may_have_effects = False
        result = Runner.run_streamed(
            target,
            await _resume_input(target, job) if job.state else _initial_input(job),
            context=None if job.state else job.ctx.deps,
            max_turns=frame_of(job.ctx).scope.limits.iterations,
            hooks=_ToolWatcher(job),
            run_config=RunConfig(model_settings=settings),
        )
        counter = UsageCounter(job, tuple(job.state["used"])) if job.state else UsageCounter(job)
        # Events are read late, so an event may come from an earlier agent than the current one.
        is_guarded = bool(result.current_agent.output_guardrails)
        try:
            async for event in result.stream_events():
                if event.type == "agent_updated_stream_event":
                    is_guarded = bool(event.new_agent.output_guardrails)
                elif event.type == "raw_response_event":
                    _observe(event.data, job, counter, hold_text=is_guarded)
        except BaseException:
            result.cancel()
            await asyncio.gather(result.run_loop_task, return_exceptions=True)
            raise
        finally:
            used = _counts(result.context_wrapper.usage)
            counter.settle(used, _model_of(result.current_agent))

        if not result.interruptions:
            if is_guarded and isinstance(result.final_output, str):
                job.say(result.final_output)
            return result.final_output
        state = result.to_state()
        questions = {
            str(n): question_about(item.name or "a tool", _arguments(item))
            for n, item in enumerate(state.get_interruptions())
        }
        saved = _without_deps(state.to_json(context_serializer=lambda _: {}))
        return Pause({"run": saved, "used": used}, questions)


class _ToolWatcher(RunHooks):
    def __init__(self, job: Job) -> None:
        self._job = job

    async def on_llm_start(self, context: Any, agent: Any, *_: Any) -> None:
        """The provider runs hosted tools, which a stored prompt may have too."""
        only_functions = all(isinstance(tool, FunctionTool) for tool in agent.tools)
        if not only_functions or agent.prompt or has_hosted_tools(agent.model_settings):
            self._job.may_have_effects = True

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        """A handoff is a call too, and can run code."""
        if any(item.type not in ("message", "reasoning") for item in response.output):
            self._job.may_have_effects = True

    async def on_tool_start(self, *_: Any) -> None:
        self._job.may_have_effects = True


def _observe(event: Any, job: Job, counter: UsageCounter, *, hold_text: bool) -> None:
    if not hold_text and (event.type == "response.output_text.delta" or event.type in _THINKING):
        job.say(event.delta, thinking=event.type in _THINKING)
    elif event.type in ("response.completed", "response.incomplete") and event.response.usage:
        counter.add(_counts(event.response.usage), event.response.model)


def _initial_input(job: Job) -> list[Json]:
    media = [file_part(file) for file in job.media]
    content = [*media, {"type": "input_text", "text": job.text}] if media else job.text
    return [*job.history, {"role": "user", "content": content}]


async def _resume_input(agent: Any, job: Job) -> Any:
    state = await RunState.from_json(agent, plain(job.state["run"]), context_override=job.ctx.deps)
    # By position, since calls in agents that are used as tools may share an id.
    for n, item in enumerate(state.get_interruptions()):
        answer = job.answers[str(n)]
        if not answer.approved:
            state.reject(item, rejection_message=rejection_text(answer))
        elif answer.arguments not in (None, _arguments(item)):
            state.reject(item, rejection_message=correction_text(answer))
        else:
            state.approve(item)
    return state


def _arguments(item: Any) -> Json:
    """Shell and patch calls have no arguments as such, so the whole call is shown."""
    if item.arguments is None:
        return plain(item.raw_item)
    try:
        return decode(item.arguments or "{}")
    except ValueError:
        return {"input": item.arguments}


def _without_deps(saved: Any) -> Any:
    """The SDK saves a context that is a mapping, also in nested runs. covey never stores deps."""
    if isinstance(saved, list):
        return [_without_deps(each) for each in saved]
    if not isinstance(saved, dict):
        return saved
    if {"context", "context_meta"} <= saved.keys():
        saved = saved | {"context": None, "context_meta": None}
    return {key: _without_deps(each) for key, each in saved.items()}


def _model_of(agent: Any) -> str | None:
    name = getattr(agent.model, "model", agent.model)
    return name if isinstance(name, str) else None


def _counts(usage: Any) -> Counts:
    kinds = ("cached_tokens", "cache_write_tokens")
    cache = (getattr(usage.input_tokens_details, kind, 0) or 0 for kind in kinds)
    return usage.input_tokens, usage.output_tokens, *cache
