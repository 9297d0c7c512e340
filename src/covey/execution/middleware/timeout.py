"""Bounds a call's running time. The clock stops while the call waits for a person."""

import asyncio
import math
from collections.abc import Awaitable
from typing import Any

from covey.execution.calls import AgentCall, Call, ModelCall, Proceed, ToolCall
from covey.execution.context import frame_of
from covey.execution.timers import Timers
from covey.types.errors import CoveyError, ModelError

CUT_SHORT = ". These may or may not have taken effect: "


class Timeout:
    def __init__(self) -> None:
        self._timers = Timers()

    def __call__(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        if (seconds := seconds_for(call)) is None or seconds == math.inf:
            return proceed(call)
        return self._timed(call, proceed, seconds)

    async def _timed(self, call: Call, proceed: Proceed, seconds: float) -> Any:
        frame = frame_of(call.ctx)
        try:
            async with asyncio.Timeout(None) as scope:
                frame.clock = clock = _Clock(self._timers, scope, seconds)
                try:
                    return await proceed(call)
                finally:
                    frame.clock = None
                    self._timers.cancel(clock)
        except TimeoutError:
            if not scope.expired():
                raise
        raise _too_slow(call, seconds)


def seconds_for(call: Call) -> float | None:
    default = frame_of(call.ctx).limits.call_timeout
    match call:
        case AgentCall():
            return call.timeout
        case ModelCall():
            return default
        case ToolCall():
            untimed = call.tool.composite or call.tool.sandboxed or call.tool.stateful
            return call.tool.timeout or (None if untimed else default)


def _too_slow(call: Call, seconds: float) -> CoveyError:
    if isinstance(call, AgentCall) or call.action == "group":
        message = f'"{call.name}" reached its timeout of {seconds:g} s'
        # A fallback or a caller that redoes the work must know what may have been done already.
        frame = frame_of(call.ctx)
        if doubts := [each for each in frame.state.all_effects if each.state == "unknown"]:
            message += CUT_SHORT + ", ".join(
                each.show(frame.run.services.secrets) for each in doubts
            )
        return CoveyError(message, kind="timeout")
    if isinstance(call, ModelCall):
        message = f"{call.name} was silent for {seconds:g} s (limits.call_timeout)"
        return ModelError(message, kind="call_timeout", retryable=True)
    limit = "its timeout" if call.tool.timeout else "limits.call_timeout"
    return CoveyError(f"{call.name} timed out after {seconds:g} s ({limit})", kind="call_timeout")


class _Clock:
    """A timeout that can be paused. `Timers` calls this object at the deadline."""

    __slots__ = ("_left", "_running", "_scope", "_seconds", "_timers")

    def __init__(self, timers: Timers, scope: asyncio.Timeout, seconds: float) -> None:
        self._timers, self._scope = timers, scope
        self._seconds = self._left = seconds
        self._running = True
        timers.set(self, seconds)

    def pause(self) -> None:
        if self._running:
            self._running, self._left = False, self._timers.left(self)
            self._timers.cancel(self)

    def resume(self) -> None:
        if not self._scope.expired():
            self._running = True
            self._timers.set(self, self._left)

    def restart(self) -> None:
        if self._running:
            self._timers.set(self, self._seconds)

    def __call__(self) -> None:
        self._running, self._left = False, 0
        if not self._scope.expired():
            self._scope.reschedule(0)
