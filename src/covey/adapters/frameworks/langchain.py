"""LangChain's runnables: chains, models, prompts, tools and functions."""

import uuid
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar, get_args, get_origin

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseLanguageModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_messages
from langchain_core.output_parsers import BaseLLMOutputParser
from langchain_core.prompt_values import PromptValue
from langchain_core.prompts import BasePromptTemplate
from langchain_core.runnables import (
    RunnableGenerator,
    RunnableParallel,
    RunnablePassthrough,
    RunnableSequence,
    RunnableWithFallbacks,
)
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.tools import BaseTool
from pydantic import BaseModel, TypeAdapter

from covey.adapters.base import BuiltIn
from covey.adapters.inputs import bind_inputs, require_all_bound, require_no_media
from covey.adapters.job import Job
from covey.adapters.task_parts import MODEL_FILES
from covey.adapters.tool_calls import has_hosted_tools
from covey.types.errors import CoveyError
from covey.types.values import digest

T = TypeVar("T")

INTERRUPT = "__interrupt__"


class LangChainAdapter(BuiltIn):
    file_kinds = MODEL_FILES

    async def run(self, target: Any, job: Job) -> object:
        job.may_have_effects = False
        config: dict[str, Any] = {"callbacks": [Observer(job)]}
        has_session_history = any(spec.id == "session_id" for spec in target.config_specs)
        if has_session_history:
            config["configurable"] = {"session_id": _session_id(job)}
        history = [] if has_session_history else convert_to_messages(job.history)
        argument = _input(target, job, history)
        job.may_have_effects = _runs_code(target)

        if isinstance(getattr(target, "last", target), RunnableGenerator):
            return await _join_chunks(target.astream(argument, config), job)

        # Not `astream`, under which `with_retry` does nothing and parsers accept broken output.
        config["callbacks"].append(streamer := _TextStreamer(job))
        result = await target.ainvoke(argument, config)
        if isinstance(result, dict) and result.get(INTERRUPT):
            raise CoveyError(
                f'"{job.ctx.agent}" holds a graph that paused, which cannot be resumed inside a '
                "chain. Add the compiled graph itself as the agent."
            )
        result = messages_as_text(result)
        if isinstance(result, str) and not streamer.has_streamed:
            job.say(result)
        return result


class Observer(BaseCallbackHandler):
    """Reports usage and possible effects, at any depth of a chain or a graph."""

    run_inline = True

    def __init__(self, job: Job) -> None:
        self._job = job

    def on_llm_end(self, response: Any, **_: Any) -> None:
        # The choices for one prompt each repeat the usage of the whole request.
        replies = [getattr(each[0], "message", None) for each in response.generations if each]
        metered: list[Any] = [each for each in replies if getattr(each, "usage_metadata", None)]
        for reply in metered:
            usage, info = reply.usage_metadata, reply.response_metadata
            details = usage.get("input_token_details", {})
            self._job.used(
                usage["input_tokens"],
                usage["output_tokens"],
                model=info.get("model_name") or info.get("model"),
                cached_tokens=details.get("cache_read"),
                cache_write_tokens=details.get("cache_creation"),
            )
        if not metered and (info := response.llm_output) and (usage := info.get("token_usage")):
            counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
            self._job.used(*counts, model=info.get("model_name"))

    def on_tool_start(self, *_: Any, **__: Any) -> None:
        self._job.may_have_effects = True

    def on_chat_model_start(self, *_: Any, invocation_params: Any = None, **__: Any) -> None:
        """The provider runs any tool that is not a function."""
        settings = dict(invocation_params or {})
        only_functions = all(map(_is_function, settings.pop("tools", None) or ()))
        if not only_functions or has_hosted_tools(settings):
            self._job.may_have_effects = True


def _is_function(tool: object) -> bool:
    """Whether `tool` is a function in OpenAI's or Anthropic's format. Others might be hosted."""
    return isinstance(tool, dict) and (tool.get("type") == "function" or "input_schema" in tool)


def _runs_code(runnable: Any) -> bool:
    """Whether the runnable contains anything other than prompts, models and parsers."""
    match runnable:
        case BaseLanguageModel():
            return has_hosted_tools(runnable)
        case BasePromptTemplate() | BaseLLMOutputParser():
            return False
        case RunnablePassthrough():
            return bool(runnable.func or runnable.afunc)
        case RunnableSequence():
            return any(map(_runs_code, runnable.steps))
        case RunnableParallel():
            return any(map(_runs_code, runnable.steps__.values()))
        case RunnableWithFallbacks():
            return any(map(_runs_code, runnable.runnables))
        case RunnableBindingBase():
            return _runs_code(runnable.bound)
    return True


class _TextStreamer(BaseCallbackHandler):
    """Streams the models' text. A model streams only to a handler with the two `tap` methods."""

    run_inline = True

    def __init__(self, job: Job) -> None:
        self._job = job
        self.has_streamed = False

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        message = getattr(chunk, "message", None) or AIMessage(token)
        self.has_streamed = self.has_streamed or bool(message.text)
        stream_message(self._job, message)

    def tap_output_aiter(self, run_id: object, output: AsyncIterator[T]) -> AsyncIterator[T]:
        return output

    def tap_output_iter(self, run_id: object, output: Iterator[T]) -> Iterator[T]:
        return output


def stream_message(job: Job, message: Any) -> None:
    for block in message.content_blocks:
        if block["type"] in ("text", "reasoning"):
            job.say(block.get(block["type"], ""), thinking=block["type"] == "reasoning")


def conversation(job: Job, history: list[Any]) -> list[Any]:
    """The earlier turns, and then the task with its images and PDFs."""
    media = [
        {"type": "image", "base64": file.base64, "mime_type": file.media_type}
        | ({} if file.is_image else {"type": "file", "filename": file.name})
        for file in job.media
    ]
    content = [*media, {"type": "text", "text": job.text}] if media else job.text
    return [*history, HumanMessage(content)]


def as_argument(kind: Any, job: Job, history: list[Any]) -> object:
    """Convert the task to a single argument whose annotation is `kind`."""
    task, origin = job.task, get_origin(kind) or kind
    if holds_messages(kind):
        return conversation(job, history)
    if kind is not Any and isinstance(origin, type):
        if issubclass(origin, BaseModel) or hasattr(origin, "__dataclass_fields__"):
            require_all_bound(job, _fields_of(origin, job))
            return TypeAdapter(kind).validate_python(job.values)
        if issubclass(origin, Mapping):
            require_all_bound(job, job.values)
            return job.values
        if origin is not str and task.input is not None:
            job.refuse_dropped(replace(task, input=None), "Its one argument gets the input.")
            return task.input
    require_no_media(job)
    only_input = task.input is not None and not (task.prompt or task.context or task.files)
    return task.input if only_input and (kind is not str or type(task.input) is str) else job.text


def _fields_of(kind: Any, job: Job) -> list[str]:
    if not issubclass(kind, BaseModel):
        return list(kind.__dataclass_fields__)
    if kind.model_config.get("extra") == "allow":
        return list(job.values)
    return [key for name, field in kind.model_fields.items() for key in (name, field.alias) if key]


def holds_messages(kind: Any) -> bool:
    if get_origin(kind) is None:
        return isinstance(kind, type) and issubclass(kind, BaseMessage)
    return any(map(holds_messages, get_args(kind)))


def messages_as_text(value: object) -> object:
    """Replace each message in `value` with its text, plus its tool calls if it has any."""
    if isinstance(value, BaseMessage):
        calls = getattr(value, "tool_calls", None)
        return {"text": str(value.text), "tool_calls": calls} if calls else str(value.text)
    if isinstance(value, PromptValue):
        return value.to_string()
    if isinstance(value, dict):
        return {key: messages_as_text(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [messages_as_text(each) for each in value]
    return value


def _input(target: Any, job: Job, history: list[Any]) -> object:
    fields = target.get_input_schema().model_fields
    if not fields and not isinstance(target, BaseTool):
        return as_argument(Any, job, history)
    if "root" in fields:
        return as_argument(fields["root"].annotation, job, history)

    values, chats, message_sent = job.values, {}, False
    for name, field in fields.items():
        if name not in values and holds_messages(field.annotation):
            if "history" in name:
                chats[name] = history
            elif name == "messages" or field.is_required():
                chats[name], message_sent = conversation(job, history), True
    others = [name for name in fields if name not in chats]
    required = [name for name in others if fields[name].is_required()]
    inputs = bind_inputs(job, required, others, message_sent=message_sent) | chats
    # A later part of a chain may read a value that its first part does not declare.
    return inputs if isinstance(target, BaseTool) else values | inputs


async def _join_chunks(chunks: AsyncIterator[Any], job: Job) -> object:
    """Concatenate chunks as LangChain does: a chunk that cannot be added replaces the total."""
    total: Any = None
    async for chunk in chunks:
        if isinstance(chunk, str | BaseMessage):
            stream_message(job, AIMessage(chunk) if isinstance(chunk, str) else chunk)
        try:
            total = chunk if total is None else total + chunk
        except TypeError:
            total = chunk
    return messages_as_text(total)


def _session_id(job: Job) -> str:
    ctx = job.ctx
    return digest([ctx.agent, ctx.user, ctx.session], 16) if ctx.session else uuid.uuid4().hex
