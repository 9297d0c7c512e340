"""Schedules the tool calls of one model reply."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from covey.execution.frame import Frame
from covey.types.outcome import YES

MAX_READS_AT_ONCE = 10


class ToolCallScheduler:
    """Calls with effects run alone and in order. The read-only calls between them run together.

    A call that waits for a person holds back later calls, but those may ask their own questions
    meanwhile. A later call that a person approves may overtake, since the person has seen both.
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
        """Queue a call, and return when it may start on its hooks and its approval."""
        if alone or self._last_was_alone:
            self._groups.append([])
        self._last_was_alone = alone
        self._groups[-1].append(frame)
        self._group_of[frame] = len(self._groups) - 1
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
            async with frame.permit(self._reads):  # A delegation releases its permit at once.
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
        # The first call in the queue looks blocked, but is about to start.
        return approved and ahead[0] not in self._queued and all(each.blocked for each in ahead)
