"""LlamaIndex's agents, workflows, query engines and chat engines."""

from contextvars import ContextVar
from copy import copy
from functools import cache
from typing import Any

from llama_index.core.agent.workflow import (
    AgentOutput,
    AgentStream,
    AgentWorkflow,
    FunctionAgent,
    ReActAgent,
    ToolCall,
)
from llama_index.core.agent.workflow.base_agent import BaseWorkflowAgent
from llama_index.core.base.response.schema import AsyncStreamingResponse, StreamingResponse
from llama_index.core.callbacks.token_counting import get_tokens_from_response
from llama_index.core.chat_engine import SimpleChatEngine
from llama_index.core.chat_engine.types import BaseChatEngine
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.event_handlers import BaseEventHandler
from llama_index.core.instrumentation.events.llm import LLMChatEndEvent, LLMCompletionEndEvent
from llama_index.core.llms import ChatMessage, DocumentBlock, ImageBlock, TextBlock
from llama_index.core.memory import ChatMemoryBuffer
from llama_index.core.query_engine import CustomQueryEngine
from llama_index.core.workflow import InputRequiredEvent, StopEvent, Workflow

from covey.adapters.base import BuiltIn
from covey.adapters.inputs import bind_inputs, require_all_bound, require_no_media
from covey.adapters.job import Job
from covey.adapters.task_parts import MODEL_FILES
from covey.adapters.tool_calls import has_hosted_tools
from covey.types.errors import ConfigError, CoveyError

# The call under way, and the providers' replies that have been counted for it.
_call: ContextVar[tuple[Job, list[object]] | None] = ContextVar("llama_index_call", default=None)


class LlamaIndexAdapter(BuiltIn):
    file_kinds = MODEL_FILES

    async def setup(self) -> None:
        _install_meter()

    async def run(self, target: Any, job: Job) -> object:
        job.may_have_effects = False
        token = _call.set((job, []))
        try:
            if isinstance(target, BaseWorkflowAgent | AgentWorkflow):
                return await _run_agent(target, job)
            if isinstance(target, Workflow):
                return await _run_workflow(target, job)
            require_no_media(job)
            if isinstance(target, BaseChatEngine):
                return await _chat(target, job)
            return await _query(target, job)
        finally:
            _call.reset(token)


async def _run_agent(agent: Any, job: Job) -> object:
    blocks = [TextBlock(text=job.text)]
    for file in job.media:
        if file.is_image:
            blocks.append(ImageBlock(image=file.data, image_mimetype=file.media_type))
        else:
            kind = file.media_type
            blocks.append(DocumentBlock(data=file.data, document_mimetype=kind, title=file.name))
    message = ChatMessage(role="user", blocks=blocks)
    job.may_have_effects = not _reports_tool_calls(agent)
    output = await _consume(agent.run(user_msg=message, chat_history=_history(job)), job)
    if (agent.output_cls or agent.structured_output_fn) and output.structured_response is None:
        # LlamaIndex only warns of this.
        message = f'"{job.ctx.agent}" did not produce its structured output'
        raise CoveyError(message, kind="output", partial=_answer(output))
    return _answer(output)


def _reports_tool_calls(agent: Any) -> bool:
    if type(agent) is AgentWorkflow:
        return all(map(_reports_tool_calls, agent.agents.values()))
    return type(agent) in (FunctionAgent, ReActAgent) and not has_hosted_tools(agent.llm)


async def _run_workflow(workflow: Any, job: Job) -> object:
    start = workflow.start_event_class
    if fields := start.model_fields:
        required = [name for name, field in fields.items() if field.is_required()]
        values = bind_inputs(job, required, fields)
    else:
        values = job.values
        require_all_bound(job, values)
    event = start(**values)
    job.may_have_effects = True
    return _answer(await _consume(workflow.run(start_event=event), job))


async def _consume(handler: Any, job: Job) -> Any:
    try:
        async for event in handler.stream_events():
            if isinstance(event, AgentStream):
                job.say(event.thinking_delta or "", thinking=True)
                job.say(event.delta)
            elif _calls_tools(event):
                job.may_have_effects = True
            elif isinstance(event, InputRequiredEvent):
                raise CoveyError(
                    f'"{job.ctx.agent}" waits for a person, and covey cannot answer a LlamaIndex '
                    "InputRequiredEvent. Ask in a separate step, before or after this agent."
                )
        return await handler
    finally:
        if not handler.is_done():
            await handler.cancel_run()


def _calls_tools(event: Any) -> bool:
    return isinstance(event, ToolCall) or bool(isinstance(event, AgentOutput) and event.tool_calls)


def _answer(result: Any) -> object:
    if isinstance(result, AgentOutput):
        structured = result.structured_response
        return (result.response.content or "") if structured is None else structured
    if isinstance(result, StopEvent):
        return {name: getattr(result, name) for name in type(result).model_fields}
    return result


async def _chat(engine: Any, job: Job) -> object:
    if not hasattr(engine, "_memory"):
        raise ConfigError(
            f'"{job.ctx.agent}": covey cannot give a {type(engine).__name__} a memory for each '
            "call, so calls would see each other. Build the engine inside a function agent."
        )
    engine = copy(engine)
    limit = getattr(engine._memory, "token_limit", None)
    engine._memory = await job.in_thread(
        ChatMemoryBuffer.from_defaults, _history(job), token_limit=limit
    )
    job.may_have_effects = type(engine) is not SimpleChatEngine or has_hosted_tools(engine._llm)
    return (await engine.achat(job.text)).response


async def _query(engine: Any, job: Job) -> object:
    job.may_have_effects = True  # An engine may run SQL, tools or code of its own.
    # This default calls the blocking method on the event loop.
    if getattr(type(engine), "acustom_query", None) is CustomQueryEngine.acustom_query:
        response = await job.in_thread(engine.query, job.text)
    else:
        response = await engine.aquery(job.text)
    if isinstance(response, AsyncStreamingResponse):
        async for piece in response.async_response_gen():
            job.say(piece)
        response = await response.get_response()
    elif isinstance(response, StreamingResponse):
        response = await job.in_thread(response.get_response)
    return response.response


def _history(job: Job) -> list[Any]:
    return [ChatMessage(**turn) for turn in job.history]


class _Meter(BaseEventHandler):
    def handle(self, event: Any, **_: Any) -> None:
        call = _call.get()
        if not (call and isinstance(event, LLMChatEndEvent | LLMCompletionEndEvent)):
            return
        job, counted = call
        raw = event.response and event.response.raw
        # A model that chats by completing, or the reverse, announces one reply twice.
        if raw and not any(raw is each for each in counted):
            counted.append(raw)
            job.used(*get_tokens_from_response(event.response), model=dict(raw).get("model"))


@cache
def _install_meter() -> None:
    """LlamaIndex's handlers are process-wide, so `_Meter` ignores calls that are not covey's."""
    get_dispatcher().add_event_handler(_Meter())
