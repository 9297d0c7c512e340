"""The end of the chain: the call itself."""

import asyncio
import sys
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any

from covey.execution.calls import AgentCall, Call, ModelCall, ToolCall
from covey.execution.cancelled import running_step
from covey.execution.context import frame_of
from covey.execution.frame import Frame
from covey.execution.handoffs import pass_on, successor_of
from covey.execution.middleware.record import as_result
from covey.types.connections import was_cut_off
from covey.types.errors import CoveyError, Failure, PartlyDone, chain_of
from covey.types.events import TextDelta
from covey.types.limits import MB
from covey.types.messages import BYTES_PER_TOKEN, Reply
from covey.types.usage import Usage
from covey.types.values import Json, encode

MAX_RESULT = 256 * MB


def perform(call: Call) -> Awaitable[Any]:
    return _model(call) if isinstance(call, ModelCall) else _attempt(call)


async def _attempt(call: AgentCall | ToolCall) -> Json:
    frame = frame_of(call.ctx)
    frame.begin_attempt()
    outer, masked, running = sys.exception(), None, running_step.set(id(frame))
    try:
        if isinstance(call, AgentCall):
            result = await _agent(call)
        elif call.by_model and call.tool.invoke_for_model:
            result = await call.tool.invoke_for_model(call.arguments, call.ctx)
        else:
            result = await call.target.invoke(call.arguments, call.ctx)
    except SystemExit as error:
        # Uncaught, this would stop the event loop and every other run on it.
        raise CoveyError(f'{call.action} "{call.name}" called exit({error.code!r})') from error
    except asyncio.CancelledError as error:
        if frame.run.ending or _is_being_cancelled():
            raise
        # Nobody cancelled this step: its own code awaited something that was cancelled.
        raise PartlyDone(f'something that "{call.name}" waited for was cancelled') from error
    except Exception as error:
        await frame.let_children_finish()
        failure = Failure.of(error)
        partial = error.partial if isinstance(error, CoveyError) else None
        cut_off = frame.state.in_doubt and was_cut_off(error, outer)
        if not _holds_secret(frame, error):
            if cut_off and failure.kind != "unknown_outcome":
                raise CoveyError(
                    failure.message, kind="unknown_outcome", partial=partial
                ) from error
            raise
        # Replace the exception: hooks and callers could log it, and its causes, with the secret.
        masked = (PartlyDone if isinstance(error, PartlyDone) else CoveyError)(
            frame.run.services.secrets.mask(failure.message),
            kind="unknown_outcome" if cut_off else failure.kind,
        )
        frame.replace_error(error, masked)
    finally:
        running_step.reset(running)
        await frame.end_attempt()
    if masked:
        raise masked
    result = as_result(call, result)
    return _within_limit(result) if isinstance(call, ToolCall) else result


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is None or bool(task.cancelling())


def _holds_secret(frame: Frame, error: Exception) -> bool:
    texts = (f"{each} {each!r}" for each in chain_of(error))
    return any(frame.run.services.secrets.redact(text) != text for text in texts)


def _agent(call: AgentCall) -> Awaitable[object]:
    frame = frame_of(call.ctx)
    if frame.scope.depth > frame.scope.max_depth:
        raise CoveyError(
            f'"{call.name}" would be {frame.scope.depth} levels deep, past the depth limit of '
            f"{frame.scope.max_depth} (limits.depth)",
            kind="depth",
        )
    if successor := successor_of(frame):
        return pass_on(call.ctx, successor, call.task)
    # A copy, so that a retry gets the task as the first attempt got it.
    return call.target.run(call.task.copy() if call.retry else call.task, call.ctx)


def _within_limit(result: Json) -> Json:
    """Truncate a result that is too large. It becomes text, since truncated JSON is invalid."""
    data = result.encode() if isinstance(result, str) else encode(result)
    if len(data) <= MAX_RESULT:
        return result
    kept = data[:MAX_RESULT].decode(errors="ignore")
    return f"{kept}\n[cut here: over the limit of 256 MB for a tool's result]"


async def _model(call: ModelCall) -> Reply:
    listener = _Listener(call)
    try:
        return await frame_of(call.ctx).run.services.model(call.name).reply(call.request, listener)
    except BaseException:
        # The provider charges for a reply that was cut off, but reported no usage for it.
        if listener.streamed:
            seen = listener.usage or Usage(call.request.tokens)
            guess = listener.streamed // BYTES_PER_TOKEN
            guess = min(guess, call.request.max_output or guess)
            listener.used(replace(seen, output_tokens=max(seen.output_tokens, guess)))
        raise


class _Listener:
    def __init__(self, call: ModelCall) -> None:
        self._call, self._frame = call, frame_of(call.ctx)
        self.streamed = 0
        self.usage: Usage | None = None

    def on_progress(self) -> None:
        if timeout := self._frame.timeout:
            timeout.restart()
        if self._call.on_progress:
            self._call.on_progress()

    def text(self, delta: str) -> None:
        self._announce(TextDelta(text=delta))

    def thinking(self, delta: str) -> None:
        self._announce(TextDelta(text=delta, thinking=True))

    def used(self, usage: Usage) -> None:
        self.usage = usage
        if self._call.on_usage:
            self._call.on_usage(usage)

    def _announce(self, delta: TextDelta) -> None:
        self.streamed += len(delta.text)
        self._frame.announce(delta)
