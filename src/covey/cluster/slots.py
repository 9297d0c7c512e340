"""Limits the runs on a worker. A run that waits for children or for a pool does not count."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from temporalio.worker import (
    CustomSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
)

from covey.runtime.manager import RunManager

# Priorities only order the tasks that a worker has taken, so it takes this many extra.
MAX_WAITING = 1000


class WorkerSlots(CustomSlotSupplier):
    """Temporal is asked for one chunk at a time, and only while a slot is free."""

    def __init__(self, slots: int, manager: RunManager) -> None:
        self._slots, self._manager = slots, manager
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        manager.become_worker(slots, self._changed.set)
        self._queue = asyncio.Lock()
        self._running = self._waiting = 0
        self._pending_permit: SlotPermit | None = None
        """The permit with which Temporal is fetching the next chunk of runs."""

    def on_chunk_queued(self) -> None:
        """The runs of the requested chunk have joined the queue."""
        self._pending_permit = None
        self._changed.set()

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        self._waiting += 1
        try:
            async with self._queue:
                await self._until(lambda: self._free > 0)
        finally:
            self._waiting -= 1
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            self._changed.set()

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        await self._until(lambda: self._pending_permit is None and self._free > self._waiting)
        self._pending_permit = SlotPermit()
        return self._pending_permit

    def try_reserve_slot(self, ctx: SlotReserveContext) -> None:
        return None

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        pass

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        """Called from one of Temporal's threads, and also when no chunk came."""
        if ctx.permit is self._pending_permit:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self.on_chunk_queued)

    @property
    def _free(self) -> int:
        idle = len(self._manager.parents) + min(
            self._manager.services.pool_limiters.waiting_tasks, MAX_WAITING
        )
        return self._slots - self._running + idle

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
