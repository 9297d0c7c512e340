"""A clock that tests can move forward."""

import asyncio
import contextlib
from typing import Any

from covey.runtime.runtime import Runtime, config_of
from covey.runtime.waker import next_due
from covey.types.clock import Clock
from covey.types.durations import Age, parse_age
from covey.types.outcome import Outcome


class SkippingClock(Clock):
    """Runs with the system's time, plus whatever has been skipped. Give it as `clock=`."""

    def __init__(self) -> None:
        self._skipped = 0.0
        self._sleepers: set[asyncio.Future[None]] = set()

    def now(self) -> float:
        return super().now() + self._skipped

    def skip(self, duration: Age) -> None:
        """Move forward by seconds, a timedelta or text such as "30d". Any thread may call this."""
        self._skipped += parse_age(duration).total_seconds()
        for skipped in tuple(self._sleepers):
            with contextlib.suppress(RuntimeError):  # Its event loop has closed.
                skipped.get_loop().call_soon_threadsafe(skipped.cancel)

    def idle_until(self, moment: float) -> None:
        self.skip(max(0, moment - self.now()))

    async def advance(self, runtime: Runtime, duration: Age, *, deps: Any = None) -> list[Outcome]:
        """Skip `duration`, and stop on the way to do whatever becomes due, as `tick` would.

        Returns the latest outcome of each run that was woken or started.
        """
        end = self.now() + parse_age(duration).total_seconds()
        outcomes: dict[str, Outcome] = {}
        self.settle_seconds = 0.001  # Otherwise each of many sleeps would cost real time.
        try:
            while True:
                began = self.now()
                outcomes |= {each.run: each for each in await runtime.tick(deps=deps)}
                if began >= end:
                    return list(outcomes.values())
                self.idle_until(min(end, await next_due(config_of(runtime), began)))
        finally:
            del self.settle_seconds

    async def sleep(self, seconds: float) -> None:
        until = self.now() + seconds
        while True:
            self._sleepers.add(skipped := asyncio.get_running_loop().create_future())
            try:
                await asyncio.wait([skipped], timeout=max(0, until - self.now()))
            finally:
                self._sleepers.remove(skipped)
            if self.now() >= until:
                return
