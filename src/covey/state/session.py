"""One operation's way to the journal: as a step of a run, or from outside any."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from covey.execution.context import Context, frame_of
from covey.journal.database import Db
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
    """The operation's own step."""

    async def look(self, work: Callable[[Db], T]) -> T:
        return await self._guarded(self.store.look(work))

    async def change(self, work: Callable[[Db], Json]) -> Json:
        """One transaction, and for a step, at most one that succeeds, however often it is resumed.

        `work` may refuse by raising a `CoveyError`, but only before it has changed anything.
        """
        if self.ctx is None:
            return await self.store.change(work)
        frame = frame_of(self.ctx)
        id = digest([frame.state.unique_key, frame.state.digest], 12)
        return await self._guarded(frame.run.writer.once(id, work))

    async def cache(self, work: Callable[[Db], None]) -> None:
        """Store what could be worked out again. Doing that twice is harmless, so no receipt."""
        await self._guarded(self.store.change(work))

    def idling(self) -> contextlib.AbstractContextManager[None]:
        """Around a short wait for another writer.

        That writer may be in another process, so the wait alone is no reason to park the run. But
        it must not keep a run alive that would be parked without it.
        """
        frame = self.ctx and frame_of(self.ctx)
        if frame and (frame.run.suspending or frame.run.state.approvals):
            return frame.waiting()
        return contextlib.nullcontext()

    async def _guarded(self, work: Awaitable[T]) -> T:
        return await (frame_of(self.ctx).run.journal_call(work) if self.ctx else work)
