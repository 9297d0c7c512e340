"""Deadlines that are nearly always called off, and so share one of the event loop's timers."""

import asyncio
import contextvars
import math
from collections.abc import Callable

Callback = Callable[[], None]
# Seconds between two looks, for each alarm, so that looking stays a small part of the loop's work.
_REST_EACH = 2e-6


class Timers:
    """For one event loop. When its timer goes off it looks at them all, so keep like with like."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: dict[Callback, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next = math.inf

    def set(self, ring: Callback, seconds: float) -> None:
        """Call `ring` after so long, and not when it was set for before."""
        self._due[ring] = due = self._loop.time() + seconds
        if due < self._next:
            self._wake_at(due)

    def cancel(self, ring: Callback) -> None:
        self._due.pop(ring, None)

    def left(self, ring: Callback) -> float:
        return self._due[ring] - self._loop.time()

    def _wake_at(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        # The timer outlasts whoever set it, and must not keep their context alive.
        self._next = due
        self._timer = self._loop.call_at(due, self._fire, context=contextvars.Context())

    def _fire(self) -> None:
        now = max(self._next, self._loop.time())  # A coarse clock lets a timer go off early.
        ripe = [ring for ring, due in self._due.items() if due <= now]
        self._timer, self._next = None, math.inf
        try:
            for ring in sorted(ripe, key=self._due.__getitem__):
                if self._due.get(ring, math.inf) <= now:
                    del self._due[ring]
                    ring()
        finally:
            if self._due:
                self._wake_at(max(min(self._due.values()), now + _REST_EACH * len(self._due)))
