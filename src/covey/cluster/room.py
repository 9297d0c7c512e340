"""How many runs a worker takes on. One that waits for its children takes no room from them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sized

from temporalio.worker import (
    CustomSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
)


class Room(CustomSlotSupplier):
    """Temporal is asked for one chunk at a time, and only while a slot is free."""

    def __init__(self, slots: int, parents: Sized) -> None:
        self._slots, self._parents = slots, parents
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._line = asyncio.Lock()
        self._inside = self._waiting = 0
        self._asking: SlotPermit | None = None

    def changed(self) -> None:
        self._changed.set()

    def has_arrived(self) -> None:
        """The runs of the chunk that was asked for have joined the line."""
        self._asking = None
        self.changed()

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        self._waiting += 1
        try:
            async with self._line:
                await self._until(lambda: self._free > 0)
        finally:
            self._waiting -= 1
        self._inside += 1
        try:
            yield
        finally:
            self._inside -= 1
            self.changed()

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        await self._until(lambda: self._asking is None and self._free > self._waiting)
        self._asking = SlotPermit()
        return self._asking

    def try_reserve_slot(self, ctx: SlotReserveContext) -> None:
        return None

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        pass

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        """From one of Temporal's threads, and also when no chunk came."""
        if ctx.permit is self._asking:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self.has_arrived)

    @property
    def _free(self) -> int:
        return self._slots - self._inside + len(self._parents)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
