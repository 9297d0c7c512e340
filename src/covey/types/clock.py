"""The time that a runtime records, and by which its waits, grants and entries expire."""

import asyncio
import time


class Clock:
    """The system's time. Timeouts of running code use the event loop's own clock."""

    def now(self) -> float:
        """Seconds since the epoch. Any thread may call this."""
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
