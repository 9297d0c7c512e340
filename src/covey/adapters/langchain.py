"""LangChain's runnables: chains, models, prompts, tools and functions."""

import uuid
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, TypeVar, get_args, get_origin

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_messages
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import RunnableGenerator
from langchain_core.tools import BaseTool
from pydantic import BaseModel, TypeAdapter

from covey.adapters.adapter import BuiltIn
from covey.adapters.job import Job
from covey.core.errors import CoveyError
from covey.core.values import digest

T = TypeVar("T")

INTERRUPT = "__interrupt__"


class LangChain(BuiltIn):
    async def run(self, target: Any, job: Job) -> object:
        config: dict[str, Any] = {"callbacks": [Meter(job)]}
        remembers = any(spec.id == "session_id" for spec in target.config_specs)
        if remembers:
            config["configurable"] = {"session_id": _session(job)}
        given = _input(target, job, [] if remembers else convert_to_messages(job.history))

        if isinstance(getattr(target, "last", target), RunnableGenerator):
            return await _generated(target.astream(given, config), job)

        # Not `astream`, under which `with_retry` does nothing and parsers accept broken output.
        config["callbacks"].append(echo := _Echo(job))
        result = await target.ainvoke(given, config)
        if isinstance(result, dict) and result.get(INTERRUPT):
            raise CoveyError(
                f'"{job.ctx.agent}" holds a graph that paused, which cannot be resumed inside a '
                "chain. Add the compiled graph itself as the agent."
            )
        result = unwrapped(result)
        if isinstance(result, str) and not echo.spoke:
            job.say(result)
        return result


class Meter(BaseCallbackHandler):
    """Reports each model call, however deep in a chain or a graph it is made."""

    run_inline = True

    def __init__(self, job: Job) -> None:
        self._job = job

    def on_llm_end(self, response: Any, **_: Any) -> None:
        # The choices for one prompt each repeat the usage of the whole request.
        replies = [getattr(each[0], "message", None) for each in response.generations if each]
        metered: list[Any] = [each for each in replies if getattr(each, "usage_metadata", None)]
        for reply in metered:
            usage, about = reply.usage_metadata, reply.response_metadata
            details = usage.get("input_token_details", {})
            self._job.used(
                usage["input_tokens"],
                usage["output_tokens"],
                model=about.get("model_name") or about.get("model"),
                cached_tokens=details.get("cache_read"),
                cache_write_tokens=details.get("cache_creation"),
            )
        if not metered and (about := response.llm_output) and (usage := about.get("token_usage")):
            counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
            self._job.used(*counts, model=about.get("model_name"))


class _Echo(BaseCallbackHandler):
    """Streams what models write. The two `tap` methods are what makes a model stream for it."""

    run_inline = True

    def __init__(self, job: Job) -> None:
        self._job = job
        self.spoke = False

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        message = getattr(chunk, "message", None) or AIMessage(token)
        self.spoke = self.spoke or bool(message.text)
        say(self._job, message)

    def tap_output_aiter(self, run_id: object, output: AsyncIterator[T]) -> AsyncIterator[T]:
        return output

    def tap_output_iter(self, run_id: object, output: Iterator[T]) -> Iterator[T]:
        return output


def say(job: Job, message: Any) -> None:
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
    return [
        *history,
        HumanMessage([*media, {"type": "text", "text": job.text}] if media else job.text),
    ]


def as_argument(kind: Any, job: Job, history: list[Any]) -> object:
    """The task as the one argument of something that is annotated with `kind`."""
    task, origin = job.task, get_origin(kind) or kind
    if holds_messages(kind):
        return conversation(job, history)
    if kind is not Any and isinstance(origin, type):
        if issubclass(origin, BaseModel) or hasattr(origin, "__dataclass_fields__"):
            return TypeAdapter(kind).validate_python(job.values)
        if issubclass(origin, Mapping):
            return job.values
        if origin is not str and task.input is not None:
            return task.input
    only_input = task.input is not None and not (task.prompt or task.context or task.files)
    return task.input if only_input and (kind is not str or type(task.input) is str) else job.text


def holds_messages(kind: Any) -> bool:
    if get_origin(kind) is None:
        return isinstance(kind, type) and issubclass(kind, BaseMessage)
    return any(map(holds_messages, get_args(kind)))


def unwrapped(value: object) -> object:
    """`value` with each message in it as its text, or with its tool calls if it makes any."""
    if isinstance(value, BaseMessage):
        calls = getattr(value, "tool_calls", None)
        return {"text": str(value.text), "tool_calls": calls} if calls else str(value.text)
    if isinstance(value, PromptValue):
        return value.to_string()
    if isinstance(value, dict):
        return {key: unwrapped(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [unwrapped(each) for each in value]
    return value


def _input(target: Any, job: Job, history: list[Any]) -> object:
    fields = target.get_input_schema().model_fields
    if not fields and not isinstance(target, BaseTool):
        return as_argument(Any, job, history)
    if "root" in fields:
        return as_argument(fields["root"].annotation, job, history)

    values: dict[str, Any] = job.values
    for name, field in fields.items():
        if name not in values and holds_messages(field.annotation):
            is_history = "history" in name
            if is_history or name == "messages" or field.is_required():
                values[name] = history if is_history else conversation(job, history)
    missing = [name for name, field in fields.items() if field.is_required() and name not in values]
    if len(missing) > 1:
        raise CoveyError(
            f'"{job.ctx.agent}" needs values for {", ".join(missing)}. Pass them as keys of its '
            "input.",
            kind="input",
        )
    for name in missing:
        values[name] = job.task.prompt if values.keys() & fields and job.task.prompt else job.text
    if isinstance(target, BaseTool):
        return {name: values[name] for name in fields if name in values}
    return values


async def _generated(chunks: AsyncIterator[Any], job: Job) -> object:
    """Adds up the chunks as LangChain does: one that cannot be added replaces the rest."""
    whole: Any = None
    async for chunk in chunks:
        if isinstance(chunk, str | BaseMessage):
            say(job, AIMessage(chunk) if isinstance(chunk, str) else chunk)
        try:
            whole = chunk if whole is None else whole + chunk
        except TypeError:
            whole = chunk
    return unwrapped(whole)


def _session(job: Job) -> str:
    ctx = job.ctx
    return digest([ctx.agent, ctx.user, ctx.session], 16) if ctx.session else uuid.uuid4().hex
