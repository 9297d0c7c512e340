"""Bounds a call's running time. The timeout is paused while the call waits for a person."""

import asyncio
import math
from collections.abc import Awaitable
from typing import Any

from covey.execution.calls import AgentCall, Call, ModelCall, Proceed, ToolCall
from covey.execution.context import frame_of
from covey.execution.tool import Tool
from covey.types.errors import CoveyError, ModelError


def timeout(call: Call, proceed: Proceed) -> Awaitable[Any]:
    if (seconds := seconds_for(call)) is None or seconds == math.inf:
        return proceed(call)
    return _timed(call, proceed, seconds)


async def _timed(call: Call, proceed: Proceed, seconds: float) -> Any:
    frame = frame_of(call.ctx)
    try:
        async with asyncio.timeout(seconds) as scope:
            frame.timeout = _PausableTimeout(scope, seconds)
            try:
                return await proceed(call)
            finally:
                frame.timeout = None
    except TimeoutError:
        if not scope.expired():
            raise
    raise timeout_error(call, seconds)


def seconds_for(call: Call) -> float | None:
    default = frame_of(call.ctx).scope.limits.call_timeout
    match call:
        case AgentCall():
            return call.timeout
        case ModelCall():
            return default
        case ToolCall(target=target):
            untimed = target.composite or (isinstance(target, Tool) and target.sandboxed)
            return target.timeout or (None if untimed else default)


def timeout_error(call: Call, seconds: float | None) -> CoveyError:
    if isinstance(call, AgentCall) or call.action == "group":
        message = f'"{call.name}" reached its timeout' + (f" of {seconds:g} s" if seconds else "")
        # A fallback or a caller that redoes the work must know what may have been done already.
        frame = frame_of(call.ctx)
        if doubts := [each for each in frame.state.all_effects if each.state == "unknown"]:
            shown = ", ".join(each.show(frame.run.services.secrets) for each in doubts)
            message += f". These may or may not have taken effect: {shown}"
        return CoveyError(message, kind="timeout")
    if isinstance(call, ModelCall):
        message = f"{call.name} was silent for {seconds:g} s (limits.call_timeout)"
        return ModelError(message, kind="call_timeout", retryable=True)
    limit = "its timeout" if call.target.timeout else "limits.call_timeout"
    return CoveyError(f"{call.name} timed out after {seconds:g} s ({limit})", kind="call_timeout")


class _PausableTimeout:
    """Pauses and restarts an `asyncio.Timeout`. A paused timeout has no deadline."""

    def __init__(self, scope: asyncio.Timeout, seconds: float) -> None:
        self._scope = scope
        self._seconds = self._left = seconds
        self._now = asyncio.get_running_loop().time

    def pause(self) -> None:
        if (deadline := self._scope.when()) is not None:
            self._left = deadline - self._now()
            self._set_deadline(None)

    def resume(self) -> None:
        self._set_deadline(self._now() + self._left)

    def restart(self) -> None:
        if self._scope.when() is not None:
            self._set_deadline(self._now() + self._seconds)

    def _set_deadline(self, deadline: float | None) -> None:
        if not self._scope.expired():
            self._scope.reschedule(deadline)
