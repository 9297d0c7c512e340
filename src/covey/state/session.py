"""One operation's access to the journal, either as a step of a run or outside any run."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from covey.execution.context import Context, frame_of
from covey.journal.boards import BoardRows
from covey.journal.connection import Db
from covey.journal.copies import Copies
from covey.journal.memories import MemoryRows
from covey.journal.store import Store
from covey.types.secrets import Secrets
from covey.types.taint import StoredTaint
from covey.types.values import Json, digest

T = TypeVar("T")
N = TypeVar("N", bound=str | None)
R = TypeVar("R", BoardRows, MemoryRows)


@dataclass(frozen=True, slots=True)
class StateSession:
    store: Store
    secrets: Secrets
    call_timeout: float
    ctx: Context | None
    """The context of the operation's own step, or None outside a run."""
    _taints_read: set[StoredTaint] = field(default_factory=set)

    async def read(self, work: Callable[[Db], T]) -> T:
        return await self._journal_call(self.store.read(work))

    async def read_values(self, open_rows: Callable[[Db], R], work: Callable[[R], T]) -> T:
        """Read values that the step will return, and so pass their taints on to the step."""
        rows, result = await self.read(lambda db: ((rows := open_rows(db)), work(rows)))
        if self.ctx:
            new = [each for each in dict.fromkeys(rows.taints) if each not in self._taints_read]
            self._taints_read.update(new)
            frame_of(self.ctx).read_stored(new)
        return result

    @property
    def taint(self) -> StoredTaint | None:
        """The taint to store with whatever this operation writes."""
        if self.ctx and (frame := frame_of(self.ctx)).state.taint:
            return StoredTaint(frame.state.taint, frame.full_key)
        return None

    async def change(self, work: Callable[[Db], Json]) -> Json:
        """Run `work` in one transaction. A step commits at most once, even if it is resumed.

        `work` may refuse by raising a `CoveyError`, but only before it has changed anything.
        """
        if self.ctx is None:
            return await self.store.change(work)
        frame = frame_of(self.ctx)
        id = digest([frame.state.unique_key, frame.state.digest], 12)
        return await self._journal_call(frame.run.writer.once(id, work))

    async def cache(self, work: Callable[[Db], None]) -> None:
        """Store data that can be recomputed. A repeat is harmless, so no receipt is written."""
        await self._journal_call(self.store.change(work))

    async def stored_as(
        self, name: N, locate: Callable[[Copies, N, bool], N], *, writes: bool
    ) -> N:
        """Where a memory or a shared board is stored. In a trial, that may be a copy."""
        if not (trial := self.ctx and frame_of(self.ctx).run.state.terms.trial):
            return name
        access = self.store.change if writes else self.store.read
        found: N = await self._journal_call(
            access(lambda db: locate(Copies(db, trial.id), name, writes))
        )
        return found

    def idling(self) -> contextlib.AbstractContextManager[None]:
        """Wraps a short wait for another writer.

        That writer may be in another process, so the wait alone is no reason to suspend the run.
        But the wait must not keep a run active that would otherwise be suspended.
        """
        frame = self.ctx and frame_of(self.ctx)
        if frame and (frame.run.suspending or frame.run.state.waits):
            return frame.waiting()
        return contextlib.nullcontext()

    async def _journal_call(self, work: Awaitable[T]) -> T:
        return await (frame_of(self.ctx).run.journal_call(work) if self.ctx else work)
