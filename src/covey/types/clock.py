"""The time that a runtime records, and by which its waits, grants and entries expire."""

import asyncio
import time


class Clock:
    """The system's time. Timeouts of running code use the event loop's own clock."""

    settle_seconds = 0.05
    """A run is suspended only after it has stayed idle for this long. Between one step's end and
    the next step's start, a busy run looks idle too."""

    def now(self) -> float:
        """Seconds since the epoch. Any thread may call this."""
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def idle_until(self, moment: float) -> None:
        """A run has nothing to do before `moment`. A clock for tests jumps there."""
