"""Pydantic AI's agents. Deferred tool calls are a pause."""

from collections.abc import AsyncIterator
from typing import Any

from pydantic_ai import (
    Agent,
    BinaryContent,
    DeferredToolRequests,
    DeferredToolResults,
    RunUsage,
    ToolApproved,
    ToolDenied,
    ToolFailed,
    messages,
)
from pydantic_ai.capabilities import AbstractCapability, ReinjectSystemPrompt
from pydantic_ai.models import Model

from covey.adapters.base import BuiltIn, Pause, Question
from covey.adapters.job import Job
from covey.adapters.task_parts import MODEL_FILES
from covey.adapters.tool_calls import has_hosted_tools, question_about, rejection_text
from covey.adapters.usage_counter import Counts, UsageCounter
from covey.types.values import as_text, decode, encode


class PydanticAIAdapter(BuiltIn):
    file_kinds = MODEL_FILES

    async def run(self, target: Any, job: Job) -> object:
        counter, usage, streams = UsageCounter(job), RunUsage(), _can_stream(target.model)
        capabilities: list[Any] = [_Observer(job, counter)]
        if streams:
            capabilities.append(_TextStreamer(job))
        if job.history:  # An agent leaves out its system prompt when it is given a history.
            capabilities.append(ReinjectSystemPrompt())
        job.may_have_effects = type(target) is not Agent
        try:
            result = await target.run(
                **(_resume_input(job) if job.state else _initial_input(job)),
                output_type=_output_type(target),
                deps=job.ctx.deps,
                usage=usage,
                capabilities=capabilities,
                infer_name=False,
            )
        finally:
            counter.settle(_counts(usage), getattr(target.model, "model_name", target.model))

        if isinstance(result.output, DeferredToolRequests):
            return _pause(result)
        if isinstance(result.output, str) and not streams:
            job.say(result.output)
        return result.output


class _Observer(AbstractCapability):
    """Reports usage and possible effects."""

    def __init__(self, job: Job, counter: UsageCounter) -> None:
        self._job, self._counter = job, counter

    async def after_model_request(self, ctx: Any, *, request_context: Any, response: Any) -> Any:
        self._counter.add(_counts(response.usage), response.model_name, response.usage.cost)
        return response

    async def prepare_model_request(self, ctx: Any, request_context: Any) -> Any:
        """The provider runs native tools, and their calls may never be reported."""
        settings = request_context.model_settings or {}
        if request_context.model_request_parameters.native_tools or has_hosted_tools(settings):
            self._job.may_have_effects = True
        return request_context

    async def before_tool_validate(self, ctx: Any, *, args: Any, **_: Any) -> Any:
        self._job.may_have_effects = True
        return args

    async def before_output_process(self, ctx: Any, *, output_context: Any, output: Any) -> Any:
        if output_context.has_function:
            self._job.may_have_effects = True
        return output


class _TextStreamer(AbstractCapability):
    """Streams text. A capability, since an `event_stream_handler` would replace the agent's own."""

    def __init__(self, job: Job) -> None:
        self._job = job

    async def wrap_run_event_stream(self, ctx: Any, *, stream: Any) -> AsyncIterator[Any]:
        async for event in stream:
            if isinstance(event, messages.PartStartEvent):
                self._say(event.part.part_kind, getattr(event.part, "content", None))
            elif isinstance(event, messages.PartDeltaEvent):
                self._say(event.delta.part_delta_kind, getattr(event.delta, "content_delta", None))
            yield event

    def _say(self, kind: str, text: str | None) -> None:
        if text and kind in ("text", "thinking"):
            self._job.say(text, thinking=kind == "thinking")


def _can_stream(model: Any) -> bool:
    if not isinstance(model, Model):
        return True
    if inner := getattr(model, "models", None) or getattr(model, "wrapped", None):
        return all(map(_can_stream, inner if isinstance(inner, list) else [inner]))
    implemented = type(model).request_stream is not Model.request_stream
    return implemented and getattr(model, "stream_function", True) is not None


def _output_type(agent: Any) -> object:
    """An output type that lets the agent pause. With output validators, the type may not change."""
    inner = agent
    while hasattr(inner, "wrapped"):
        inner = inner.wrapped
    if getattr(inner, "_output_validators", True):
        return None
    return [agent.output_type, DeferredToolRequests]


def _initial_input(job: Job) -> dict[str, object]:
    media = [BinaryContent(f.data, media_type=f.media_type) for f in job.media]
    history = [
        messages.ModelRequest([messages.UserPromptPart(each["content"])])
        if each["role"] == "user"
        else messages.ModelResponse([messages.TextPart(each["content"])])
        for each in job.history
    ]
    return {"user_prompt": [*media, job.text] if media else job.text, "message_history": history}


def _pause(result: Any) -> Pause:
    waiting, questions = result.output, {}
    for call in waiting.approvals:
        reason = as_text(waiting.metadata.get(call.tool_call_id) or "")
        questions[call.tool_call_id] = question_about(call.tool_name, call.args_as_dict(), reason)
    for call in waiting.calls:
        text = f"What is the result of {call.tool_name}? Give it as the answer's data."
        questions[call.tool_call_id] = Question(text, call.args_as_dict(), call.tool_name)
    external = [call.tool_call_id for call in waiting.calls]
    return Pause({"messages": decode(result.all_messages_json()), "external": external}, questions)


def _resume_input(job: Job) -> dict[str, object]:
    results = DeferredToolResults()
    for id, answer in job.answers.items():
        if id not in job.state["external"]:
            approval = ToolApproved(override_args=answer.arguments)
            results.approvals[id] = (
                approval if answer.approved else ToolDenied(rejection_text(answer))
            )
        elif answer.approved:
            results.calls[id] = answer.verdict if answer.data is None else answer.data
        else:
            results.calls[id] = ToolFailed(rejection_text(answer))
    history = messages.ModelMessagesTypeAdapter.validate_json(encode(job.state["messages"]))
    return {"message_history": history, "deferred_tool_results": results}


def _counts(usage: Any) -> Counts:
    cache = usage.cache_read_tokens, usage.cache_write_tokens
    return usage.input_tokens, usage.output_tokens, *cache
