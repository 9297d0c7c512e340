"""Bounds a call's running time. The timeout is paused while the call waits for a person."""

import asyncio
import math
from collections.abc import Awaitable
from typing import Any

from covey.execution.calls import AgentCall, Call, ModelCall, Proceed, ToolCall
from covey.execution.context import frame_of
from covey.execution.tool import Tool
from covey.types.errors import CoveyError, ModelError, TimedOut


def timeout(call: Call, proceed: Proceed) -> Awaitable[Any]:
    if (seconds := seconds_for(call)) is None or seconds == math.inf:
        return proceed(call)
    return _timed(call, proceed, seconds)


async def _timed(call: Call, proceed: Proceed, seconds: float) -> Any:
    frame = frame_of(call.ctx)
    try:
        async with asyncio.timeout(None) as scope:
            timer = frame.timeout = _PausableTimeout(scope, seconds)
            try:
                return await proceed(call)
            finally:
                frame.timeout = None
                timer.close()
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
        return TimedOut(message)
    if isinstance(call, ModelCall):
        message = f"{call.name} was silent for {seconds:g} s (limits.call_timeout)"
        return ModelError(message, kind="call_timeout", retryable=True)
    limit = "its timeout" if call.target.timeout else "limits.call_timeout"
    return CoveyError(f"{call.name} timed out after {seconds:g} s ({limit})", kind="call_timeout")


class _PausableTimeout:
    """Expires `scope`. Each chunk of a reply moves the deadline, so moving it sets no timer."""

    def __init__(self, scope: asyncio.Timeout, seconds: float) -> None:
        self._scope, self._loop = scope, asyncio.get_running_loop()
        self._seconds = self._left = seconds
        self._deadline: float | None = None
        """None while paused. It is never earlier than the timer."""
        self._timer: asyncio.TimerHandle | None = None
        self.resume()

    def pause(self) -> None:
        if self._deadline is not None:
            self._left, self._deadline = self._deadline - self._loop.time(), None

    def resume(self) -> None:
        if self._deadline is None:
            self._deadline = self._loop.time() + self._left
        self._timer = self._timer or self._loop.call_at(self._deadline, self._on_timer)

    def restart(self) -> None:
        self._left = self._seconds
        if self._deadline is not None:
            self._deadline = self._loop.time() + self._seconds

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _on_timer(self) -> None:
        assert self._timer is not None
        if self._deadline is not None and self._deadline <= self._timer.when():
            self._scope.reschedule(0)  # `_timer` stays set, so this happens only once.
        else:
            self._timer = None
            if self._deadline is not None:
                self.resume()
