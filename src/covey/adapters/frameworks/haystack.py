"""Haystack's agents and pipelines."""

import inspect
from collections.abc import Mapping
from contextlib import aclosing
from copy import copy
from typing import Any

from haystack.components.agents import Agent
from haystack.components.generators.chat import OpenAIChatGenerator
from haystack.dataclasses import ChatMessage, FileContent, ImageContent

from covey.adapters.base import BuiltIn
from covey.adapters.inputs import bind_inputs
from covey.adapters.job import Job
from covey.adapters.task_parts import MODEL_FILES
from covey.adapters.tool_calls import has_hosted_tools
from covey.adapters.usage_counter import report_usage
from covey.types.errors import CoveyError
from covey.types.values import decode

_UNFINISHED = {"max_agent_steps": "iterations", "length": "output", "content_filter": "output"}
# An input that happens to have one of these keys must not reconfigure a component.
_SETTINGS = {"template", "generation_kwargs", "tools", "streaming_callback", "hook_context"}
_READ_ONLY = tuple(
    f"haystack.components.{kind}." for kind in ("builders", "generators", "retrievers")
)


class HaystackAdapter(BuiltIn):
    file_kinds = MODEL_FILES

    async def run(self, target: Any, job: Job) -> object:
        job.may_have_effects = False
        return await (_run_agent if isinstance(target, Agent) else _run_pipeline)(target, job)


async def _run_agent(agent: Any, job: Job) -> object:
    await agent.warm_up_async()
    # These are the variables of its prompts and the keys of its state.
    sockets = agent.__haystack_input__._sockets_dict.keys() - _SETTINGS - {"messages"}
    inputs = {name: value for name, value in job.values.items() if name in sockets}
    if isinstance(job.ctx.deps, Mapping):
        inputs["hook_context"] = dict(job.ctx.deps)
    metered = copy(agent)
    metered.chat_generator = _MeteredGenerator(agent.chat_generator, job)
    job.may_have_effects = type(agent) is not Agent or has_hosted_tools(agent.chat_generator)
    outputs = await metered.run_async(_conversation(job), **inputs, **_streaming_inputs(agent, job))
    answer = _answer(outputs, job)
    format = _generation_kwargs(agent.chat_generator).get("response_format")
    is_json = format and format != {"type": "text"} and outputs["exit_reason"] == "text"
    return decode(answer) if is_json else answer


def _answer(outputs: Mapping[str, Any], job: Job) -> Any:
    answer = _unwrapped(outputs["last_message"])
    if kind := _UNFINISHED.get(reason := outputs["exit_reason"]):
        message = f'"{job.ctx.agent}" stopped before it had finished: {reason}'
        raise CoveyError(message, kind=kind, partial=answer)
    return answer


async def _run_pipeline(pipeline: Any, job: Job) -> object:
    components, data = dict(pipeline.walk()), _inputs(pipeline, job)
    for name, component in components.items():
        data[name] = data.get(name, {}) | _streaming_inputs(component, job)
    job.may_have_effects = not all(map(_only_reads, components.values()))
    # Haystack yields each component's outputs and then all of them again. Count them only once.
    latest: dict[str, Any] = {}
    try:
        async with aclosing(pipeline.run_async_generator(data, set(components))) as progress:
            async for outputs in progress:
                _report_outputs(components, latest, job)
                latest = outputs
    except BaseException:
        _report_outputs(components, latest, job)
        raise

    results: dict[str, Any] = {}
    for name, sockets in pipeline.outputs().items():
        outputs = latest.get(name, {})
        if outputs and isinstance(components[name], Agent):
            if "last_message" in sockets and "messages" in sockets:
                results[name] = _answer(outputs, job)
        elif values := {key: _unwrapped(outputs[key]) for key in sockets if key in outputs}:
            if len(values.get("replies", ())) == 1:
                values["replies"] = values["replies"][0]
            results[name] = next(iter(values.values())) if len(values) == 1 else values
    if not results:
        raise CoveyError(f'"{job.ctx.agent}" ended with no output. Is a component blocked?')
    return next(iter(results.values())) if len(results) == 1 else results


def _only_reads(component: Any) -> bool:
    return type(component).__module__.startswith(_READ_ONLY) and not has_hosted_tools(component)


def _inputs(pipeline: Any, job: Job) -> dict[str, dict[str, Any]]:
    sockets = [
        (component, name, socket)
        for component, ports in pipeline.inputs().items()
        for name, socket in ports.items()
        if socket["is_mandatory"] or name not in _SETTINGS
    ]
    required = {name: None for _, name, socket in sockets if socket["is_mandatory"]}
    chats = {"messages": _conversation(job)} if "messages" in required else {}
    optional = [name for _, name, _ in sockets if name not in required and name != "messages"]
    others = [name for name in required if name not in chats]
    values = bind_inputs(job, others, optional, message_sent=bool(chats)) | chats
    data: dict[str, dict[str, Any]] = {}
    for component, name, _ in sockets:
        if name in values:
            data.setdefault(component, {})[name] = values[name]
    return data


def _conversation(job: Job) -> list[Any]:
    speakers = {"user": ChatMessage.from_user, "assistant": ChatMessage.from_assistant}
    media = [
        ImageContent(file.base64, file.media_type)
        if file.is_image
        else FileContent(file.base64, file.media_type, file.name)
        for file in job.media
    ]
    earlier = [speakers[turn["role"]](turn["content"]) for turn in job.history]
    return [*earlier, ChatMessage.from_user(content_parts=[job.text, *media])]


def _streaming_inputs(component: Any, job: Job) -> dict[str, Any]:
    """The inputs that make a component stream. A component with its own callback keeps it."""
    generator = component.chat_generator if isinstance(component, Agent) else component
    if (
        not hasattr(generator, "run_async")
        or "streaming_callback" not in inspect.signature(generator.run_async).parameters
        or any(getattr(each, "streaming_callback", None) for each in (component, generator))
        or _generation_kwargs(generator).get("n", 1) > 1
        or _generation_kwargs(generator).get("response_format")
    ):
        return {}

    async def say(chunk: Any) -> None:
        if chunk.reasoning:
            job.say(chunk.reasoning.reasoning_text, thinking=True)
        job.say(chunk.content)

    inputs: dict[str, Any] = {"streaming_callback": say}
    if isinstance(generator, OpenAIChatGenerator):  # Its streams have no usage otherwise.
        options = {"include_usage": True} | _generation_kwargs(generator).get("stream_options", {})
        inputs["generation_kwargs"] = {"stream_options": options}
    return inputs


def _generation_kwargs(generator: Any) -> dict[str, Any]:
    return getattr(generator, "generation_kwargs", None) or {}


def _unwrapped(value: Any) -> Any:
    if isinstance(value, ChatMessage):
        if result := value.tool_call_result:
            return _unwrapped(result.result)
        return value.to_dict() if value.text is None else value.text
    if isinstance(value, list):
        return [_unwrapped(each) for each in value]
    return value.to_dict() if hasattr(value, "to_dict") else value


class _MeteredGenerator:
    """Wraps a chat generator to report usage per call, so that a later failure cannot hide it."""

    def __init__(self, generator: Any, job: Job) -> None:
        self._generator, self._job = generator, job

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)

    async def run_async(self, **inputs: Any) -> Any:
        if hasattr(self._generator, "run_async"):
            outputs = await self._generator.run_async(**inputs)
        else:
            outputs = await self._job.in_thread(self._generator.run, **inputs)
        if any(reply.tool_calls for reply in outputs["replies"]):
            self._job.may_have_effects = True
        _report_replies(outputs["replies"], self._job)
        return outputs


def _report_outputs(components: Mapping[str, Any], outputs: Mapping[str, Any], job: Job) -> None:
    for name, output in outputs.items():
        if isinstance(components[name], Agent):
            model = getattr(components[name].chat_generator, "model", None)
            report_usage(job, output.get("token_usage") or {}, model)
        elif type(components[name]).__name__.endswith("Generator"):
            _report_replies(output.get("replies", []), job)


def _report_replies(replies: list[Any], job: Job) -> None:
    """Each of one call's replies carries the usage of the whole call."""
    if replies and isinstance(replies[0], ChatMessage):
        report_usage(job, replies[0].meta.get("usage") or {}, replies[0].meta.get("model"))
