"""Orders the tool calls of one reply."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from covey.execution.frame import Frame
from covey.types.outcome import YES

MAX_READS_AT_ONCE = 10


class ToolCallScheduler:
    """Calls with effects run alone and in order; those between two of them run together.

    A call that waits for a person holds back the calls behind it, but they may ask their own
    questions meanwhile. One that a person approves may pass it: they have seen both.
    """

    def __init__(self, parent: Frame) -> None:
        self._parent = parent
        self._group_of: dict[Frame, int] = {}
        self._groups: list[list[Frame]] = []
        self._last_was_alone = True
        self._queued: set[Frame] = set()
        self._running: set[Frame] = set()
        self._reads = asyncio.Semaphore(MAX_READS_AT_ONCE)

    async def add(self, frame: Frame, *, alone: bool) -> None:
        """Put a call in line, and return when it may start on its hooks and its approval."""
        if alone or self._last_was_alone:
            self._groups.append([])
        self._last_was_alone = alone
        self._groups[-1].append(frame)
        self._group_of[frame] = len(self._groups) - 1
        frame.scheduler = self
        await self._parent.until(lambda: all(each.blocked for each in self._ahead(frame)))

    @asynccontextmanager
    async def turn(self, frame: Frame) -> AsyncIterator[None]:
        if not self._may_go(frame):
            self._queued.add(frame)
            with frame.waiting():
                await self._parent.until(lambda: self._may_go(frame))
            self._queued.remove(frame)
        self._running.add(frame)
        try:
            async with frame.permit(self._reads):  # A delegation gives its own back at once.
                yield
        finally:
            self._running.remove(frame)
            self._parent.notify()

    def _ahead(self, frame: Frame) -> Iterator[Frame]:
        for group in self._groups[: self._group_of[frame]]:
            yield from (each for each in group if not each.done)

    def _may_go(self, frame: Frame) -> bool:
        group = self._group_of[frame]
        if any(self._group_of[each] != group and not each.blocked for each in self._running):
            return False
        if not (ahead := list(self._ahead(frame))):
            return True
        approved = any(a.approved and a != YES for _, a in frame.state.answers)
        # The first in line looks blocked while it is queued, but is about to go.
        return approved and ahead[0] not in self._queued and all(each.blocked for each in ahead)
