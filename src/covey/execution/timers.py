"""Many deadlines on one timer of the event loop, which is cheap since nearly all are cancelled."""

import asyncio
import contextvars
import math
from collections.abc import Callable

Callback = Callable[[], None]
# The minimum seconds between two scans, per deadline, so that scanning stays cheap.
_SCAN_INTERVAL = 2e-6


class Timers:
    """For one event loop. Each expiry scans all deadlines, so keep short and long ones apart."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: dict[Callback, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next = math.inf

    def set(self, callback: Callback, seconds: float) -> None:
        """Call `callback` after `seconds`. This replaces its earlier deadline, if it has one."""
        self._due[callback] = due = self._loop.time() + seconds
        if due < self._next:
            self._wake_at(due)

    def cancel(self, callback: Callback) -> None:
        self._due.pop(callback, None)

    def left(self, callback: Callback) -> float:
        return self._due[callback] - self._loop.time()

    def _wake_at(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        # The timer outlives the caller, and must not keep the caller's context alive.
        self._next = due
        self._timer = self._loop.call_at(due, self._fire, context=contextvars.Context())

    def _fire(self) -> None:
        now = max(self._next, self._loop.time())  # With a coarse clock, a timer can fire early.
        expired = [callback for callback, due in self._due.items() if due <= now]
        self._timer, self._next = None, math.inf
        try:
            for callback in sorted(expired, key=self._due.__getitem__):
                if self._due.get(callback, math.inf) <= now:
                    del self._due[callback]
                    callback()
        finally:
            if self._due:
                self._wake_at(max(min(self._due.values()), now + _SCAN_INTERVAL * len(self._due)))
