"""A clock that tests can move forward."""

import asyncio
import contextlib

from covey.types.clock import Clock
from covey.types.durations import Age, parse_age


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
