"""Semantic Kernel's agents. Their memory is in a thread, and each call starts a new thread."""

import re
from contextlib import aclosing
from typing import Any

from semantic_kernel.agents import Agent, ChatCompletionAgent
from semantic_kernel.contents import (
    AuthorRole,
    ChatMessageContent,
    FunctionResultContent,
    ImageContent,
    TextContent,
)
from semantic_kernel.functions import KernelArguments

from covey.adapters.base import BuiltIn
from covey.adapters.job import Job
from covey.adapters.tool_calls import has_hosted_tools
from covey.adapters.usage_counter import UsageCounter, counts_in
from covey.types.errors import CoveyError
from covey.types.values import as_text, decode


class SemanticKernelAdapter(BuiltIn):
    file_kinds = ("text", "image")

    async def run(self, target: Any, job: Job) -> object:
        job.may_have_effects = _has_tools(target)
        turn = _Turn(job)
        items = target.invoke_stream(
            _messages(job), arguments=_arguments(target, job), on_intermediate_message=turn.observe
        )
        async with aclosing(items):
            async for item in items:
                turn.add_chunk(item.message)
        text = "".join(turn.pieces)
        if not text:  # A filter can end the run with a function's result.
            return turn.function_result
        if not _answers_in_json(target):
            return text
        try:
            return decode(text)
        except ValueError:
            message = f'"{job.ctx.agent}" has a response_format, but did not answer in JSON'
            raise CoveyError(message, kind="output", partial=text) from None


def _has_tools(agent: Any) -> bool:
    """Other kinds of agent run at a service, with whatever tools they have there."""
    if type(agent) is not ChatCompletionAgent or agent.kernel.plugins:
        return True
    settings = getattr(agent.arguments, "execution_settings", None) or {}
    return any(map(has_hosted_tools, settings.values()))


class _Turn:
    """The state of the current model call. A function's result starts the next call."""

    def __init__(self, job: Job) -> None:
        self.pieces: list[str] = []
        self.function_result: object = ""
        self._job = job
        self._counter = UsageCounter(job)

    async def observe(self, message: ChatMessageContent) -> None:
        for item in message.items:
            if isinstance(item, FunctionResultContent):
                self.pieces, self.function_result = [], item.result
                self._counter = UsageCounter(self._job)

    def add_chunk(self, chunk: Any) -> None:
        self.pieces.append(chunk.content)
        self._job.say(chunk.content)
        if usage := chunk.metadata.get("usage"):
            # Some connectors repeat the total so far in every chunk.
            counts = counts_in(usage if isinstance(usage, dict) else usage.model_dump())
            self._counter.settle(counts, chunk.ai_model_id)


def _messages(job: Job) -> list[ChatMessageContent]:
    images = [
        ImageContent(data=file.data, data_format="base64", mime_type=file.media_type)
        for file in job.images
    ]
    earlier = [
        ChatMessageContent(role=AuthorRole(each["role"]), content=each["content"])
        for each in job.history
    ]
    items = [TextContent(text=job.text), *images]
    return [*earlier, ChatMessageContent(role=AuthorRole.USER, items=items)]


def _arguments(agent: Agent, job: Job) -> KernelArguments:
    """Only the values that the agent's instructions name, since its functions also get them."""
    named = set(re.findall(r"\w+", " ".join(re.findall(r"{{(.*?)}}", agent.instructions or ""))))
    named.discard("settings")  # KernelArguments keeps that word for itself.
    return KernelArguments(**{k: as_text(value) for k, value in job.values.items() if k in named})


def _answers_in_json(agent: Agent) -> bool:
    all_settings = getattr(agent.arguments, "execution_settings", None) or {}
    formats = (
        getattr(settings, "response_format", None) or settings.extension_data.get("response_format")
        for settings in all_settings.values()
    )
    return any(each and each != {"type": "text"} for each in formats)
