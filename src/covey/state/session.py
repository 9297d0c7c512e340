"""One operation's access to the journal, either as a step of a run or outside any run."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from covey.execution.context import Context, frame_of
from covey.journal.connection import Db
from covey.journal.store import Store
from covey.types.secrets import Secrets
from covey.types.values import Json, digest

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class StateSession:
    store: Store
    secrets: Secrets
    call_timeout: float
    ctx: Context | None
    """The context of the operation's own step, or None outside a run."""

    async def read(self, work: Callable[[Db], T]) -> T:
        return await self._guarded(self.store.read(work))

    async def change(self, work: Callable[[Db], Json]) -> Json:
        """Run `work` in one transaction. A step commits at most once, even if it is resumed.

        `work` may refuse by raising a `CoveyError`, but only before it has changed anything.
        """
        if self.ctx is None:
            return await self.store.change(work)
        frame = frame_of(self.ctx)
        id = digest([frame.state.unique_key, frame.state.digest], 12)
        return await self._guarded(frame.run.writer.once(id, work))

    async def cache(self, work: Callable[[Db], None]) -> None:
        """Store data that can be recomputed. A repeat is harmless, so no receipt is written."""
        await self._guarded(self.store.change(work))

    def idling(self) -> contextlib.AbstractContextManager[None]:
        """Wraps a short wait for another writer.

        That writer may be in another process, so the wait alone is no reason to suspend the run.
        But the wait must not keep a run active that would otherwise be suspended.
        """
        frame = self.ctx and frame_of(self.ctx)
        if frame and (frame.run.suspending or frame.run.state.waits):
            return frame.waiting()
        return contextlib.nullcontext()

    async def _guarded(self, work: Awaitable[T]) -> T:
        return await (frame_of(self.ctx).run.journal_call(work) if self.ctx else work)
