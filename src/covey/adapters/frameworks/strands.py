"""Strands agents. An agent holds its conversation and cannot be copied, so calls are serialized."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any
from weakref import WeakKeyDictionary

from strands import Agent
from strands.handlers import PrintingCallbackHandler, null_callback_handler
from strands.types.session import decode_bytes_values, encode_bytes_values

from covey.adapters.base import BuiltIn, Pause, Question
from covey.adapters.job import Job
from covey.adapters.tool_calls import has_hosted_tools
from covey.types.errors import CoveyError
from covey.types.outcome import Answer
from covey.types.values import Json, plain

POLL_SECONDS = 0.02
# `tool_use` means that a tool has ended the loop on purpose.
_FINISHED = ("end_turn", "stop_sequence", "tool_use")
# Runtimes on different event loops may share an agent, which rules out asyncio's locks.
_locks: WeakKeyDictionary[Agent, threading.Lock] = WeakKeyDictionary()


class StrandsAdapter(BuiltIn):
    file_kinds = ("text", "image")

    async def run(self, target: Any, job: Job) -> object:
        job.may_have_effects = False
        await self.check(target)
        async with _exclusive_use(target):
            if job.state is None:
                prompt = _messages(job)
            else:
                snapshot = _snapshot(target)
                snapshot.data |= decode_bytes_values(job.state)
                target.load_snapshot(snapshot)
                prompt = [_response(key, answer) for key, answer in job.answers.items()]
            job.may_have_effects = type(target) is not Agent or has_hosted_tools(target.model)
            result = await _invoke(target, prompt, job)
            if result.stop_reason == "interrupt":
                state = encode_bytes_values(target.take_snapshot(preset="session").data)
                return Pause(state, {each.id: _question(each) for each in result.interrupts})
        if result.structured_output is not None:
            return result.structured_output
        text = str(result).removesuffix("\n")
        if result.stop_reason not in _FINISHED:
            message = f'"{job.ctx.agent}" stopped before it had finished: {result.stop_reason}'
            raise CoveyError(message, partial=text or None)
        return text

    async def check(self, target: Any) -> None:
        if getattr(target, "_session_manager", None):
            raise CoveyError(
                "this Strands agent has a session_manager, which would gather every caller's "
                "messages in one conversation. Remove it: covey passes each call its own history.",
                kind="config",
            )


@asynccontextmanager
async def _exclusive_use(agent: Agent) -> AsyncIterator[None]:
    """Lock the agent for one call, and restore its state afterwards."""
    lock = _locks.setdefault(agent, threading.Lock())
    while not lock.acquire(blocking=False):  # noqa: ASYNC110
        await asyncio.sleep(POLL_SECONDS)
    try:
        before, handler = _snapshot(agent), agent.callback_handler
        metrics = agent.event_loop_metrics
        try:
            agent.event_loop_metrics = type(metrics)()  # Its traces hold every message.
            if type(handler) is PrintingCallbackHandler:  # The default, which writes to stdout.
                agent.callback_handler = null_callback_handler
            yield
        finally:
            agent.callback_handler, agent.event_loop_metrics = handler, metrics
            agent.load_snapshot(before)
    finally:
        lock.release()


def _snapshot(agent: Agent) -> Any:
    return agent.take_snapshot(preset="session", include=["system_prompt"])


async def _invoke(agent: Agent, prompt: list[Json], job: Job) -> Any:
    events = agent.stream_async(prompt, invocation_state={"deps": job.ctx.deps})
    result = None
    async with aclosing(events):
        async for event in events:
            if "result" in event:
                result = event["result"]
            elif any("toolUse" in block for block in event.get("message", {}).get("content", ())):
                job.may_have_effects = True  # The tools start when the next event is asked for.
            elif "data" in event:
                job.say(event["data"])
            elif "reasoningText" in event:
                job.say(event["reasoningText"], thinking=True)
            elif usage := event.get("event", {}).get("metadata", {}).get("usage"):
                job.used(
                    # Only some providers count cached tokens in inputTokens. The total has them.
                    max(usage["inputTokens"], usage["totalTokens"] - usage["outputTokens"]),
                    usage["outputTokens"],
                    model=_model_of(agent),
                    cached_tokens=usage.get("cacheReadInputTokens"),
                    cache_write_tokens=usage.get("cacheWriteInputTokens"),
                )
    return result


def _model_of(agent: Agent) -> str | None:
    config = agent.model.get_config()
    return config.get("model_id") if isinstance(config, dict) else None


def _messages(job: Job) -> list[Json]:
    images = []
    for file in job.images:
        format = file.media_type.removeprefix("image/")
        images.append({"image": {"format": format, "source": {"bytes": file.data}}})
    earlier = [
        {"role": each["role"], "content": [{"text": each["content"]}]} for each in job.history
    ]
    return [*earlier, {"role": "user", "content": [*images, {"text": job.text}]}]


def _question(interrupt: Any) -> Question:
    if interrupt.reason and isinstance(interrupt.reason, str):
        return Question(interrupt.reason)
    return Question(interrupt.name, plain(interrupt.reason))


def _response(key: str, answer: Answer) -> Json:
    """The answer's data, or a boolean, which Strands' checks accept. A rejection is False."""
    response = answer.data if answer.approved and answer.data is not None else answer.approved
    return {"interruptResponse": {"interruptId": key, "response": response}}
