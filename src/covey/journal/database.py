"""The journal's database interface: a few threads, each with a connection and a work queue.

The code that uses this interface writes one dialect of SQL, which SQLite and PostgreSQL accept.
"""

import asyncio
import contextlib
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal, TypeVar

from covey.journal.connection import Db
from covey.journal.errors import Damaged, Tampered
from covey.journal.owners import Owners
from covey.types.clock import Clock
from covey.types.errors import ConfigError, CoveyError

T = TypeVar("T")
Item = TypeVar("Item")
Mode = Literal["read", "write", "sync"]
GroupWork = Callable[[Db, list[Item]], Sequence[T | CoveyError]]
"""Returns a result or an error for each item, in order."""
REPORTS_PER_LOOP_ITERATION = 64
"""See `_Reporter`. Any number from 8 to 128 does about as well."""


@dataclass(slots=True)
class Operation:
    work: Callable[[Db], Any]
    mode: Mode
    run: str | None
    alone: bool
    loop: asyncio.AbstractEventLoop
    report: Callable[["Operation"], None]
    """Called on `loop` when the operation is done."""
    result: Any = None
    error: BaseException | None = None

    def write(self, db: Db) -> None:
        try:
            self.result, self.error = self.work(db), None
        except CoveyError as refusal:
            self.error = refusal


class ConnectionThread(ABC):
    """One thread and its connection. Writes that queue up together may share one commit."""

    def __init__(self, journal: str) -> None:
        self.journal = journal
        self._queue: SimpleQueue[Operation | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._reporter = _Reporter()

    @abstractmethod
    def read(self, operation: Operation) -> None: ...

    @abstractmethod
    def write(self, operations: list[Operation]) -> None: ...

    @abstractmethod
    def disconnect(self) -> None: ...

    @abstractmethod
    def explained(self, error: Exception) -> Exception:
        """Convert a database error to a `JournalError`. Return any other error unchanged."""

    def put(self, operation: Operation) -> None:
        self._queue.put(operation)
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="journal", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        if self._thread:
            self._queue.put(None)
            self._thread.join()
            self._thread = None

    def _serve(self) -> None:
        while self._serve_batch():
            pass
        self.disconnect()

    def _serve_batch(self) -> bool:
        batch = [self._queue.get()]
        while not self._queue.empty():
            batch.append(self._queue.get())
        reads: list[Operation] = []
        writes: list[Operation] = []
        for operation in filter(None, batch):
            (reads if operation.mode == "read" else writes).append(operation)
        if writes:
            self.attempt(writes, self.write)
            self._reporter.schedule(writes)
        if reads:
            for operation in reads:
                self.attempt([operation], lambda operations: self.read(*operations))
            self._reporter.schedule(reads)
        return batch[-1] is not None

    def attempt(self, operations: list[Operation], run: Callable[[list[Operation]], None]) -> None:
        try:
            run(operations)
        except Exception as error:
            for operation in operations:
                operation.error = self._translated(error)

    def _translated(self, error: Exception) -> Exception:
        if isinstance(error, UnicodeEncodeError):
            return ConfigError(f"{error.object!r} is not valid text")
        if isinstance(error, Tampered):
            damaged = f"the journal {self.journal} is damaged"
            return Damaged(f"{damaged}: {error}. Restore a backup.")
        return self.explained(error)


class Database(ABC):
    """Connects on first use."""

    def __init__(
        self, name: str, owners: Owners, threads: Sequence[ConnectionThread], clock: Clock
    ) -> None:
        self.name = name
        """The name to show in messages. It never contains a password."""
        self.owners, self.clock = owners, clock
        self.path: Path | None = None
        self._threads = threads
        self._starting = threading.Lock()
        self._groups: dict[tuple[object, object], dict[asyncio.Future[Any], Any]] = {}

    @property
    def exists(self) -> bool:
        """False if nothing is stored yet that would outlast this process."""
        return True

    @abstractmethod
    def thread_for(self, mode: Mode, run: str | None) -> ConnectionThread: ...

    @abstractmethod
    async def backup(self, target: Path) -> list[Path]:
        """Copy the journal while it is in use, and return the files that were written."""

    def submit(
        self,
        work: Callable[[Db], T],
        mode: Mode = "read",
        *,
        run: str | None = None,
        alone: bool = False,
    ) -> "asyncio.Future[T]":
        """Run `work` on a connection thread. A `sync` write is also flushed to the disk.

        Writes with the same `run` (or with none) keep their order.
        A write may be tried more than once, but takes effect once. It may raise a `CoveyError` only
        before it has changed anything, because other writes share its transaction. A write for a
        run must lock nothing but that run, unless it passes `alone`.
        """
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.queue(work, partial(_settle, future), mode, run=run, alone=alone)
        return future

    def submit_together(
        self, work: GroupWork[Item, T], item: Item, mode: Mode = "read"
    ) -> "asyncio.Future[T]":
        """Run `work` once for all the items that have come while its last call was under way.

        So a thousand runs need a few queries, and not a few each. Such a write keeps no order with
        other writes.
        """
        loop = asyncio.get_running_loop()
        if (key := (loop, work)) not in self._groups:
            self._groups[key] = {}
            loop.call_soon(self._submit_group, work, mode)
        future: asyncio.Future[T] = loop.create_future()
        self._groups[key][future] = item
        return future

    def _submit_group(self, work: GroupWork[Any, Any], mode: Mode) -> None:
        if not (group := self._groups.pop(key := (asyncio.get_running_loop(), work))):
            return
        self._groups[key] = {}

        def report(operation: Operation) -> None:
            _settle_each([*group], operation)
            self._submit_group(work, mode)

        self.queue(lambda db: work(db, [*group.values()]), report, mode, run=None, alone=True)

    def queue(
        self,
        work: Callable[[Db], object],
        report: Callable[[Operation], None],
        mode: Mode,
        *,
        run: str | None,
        alone: bool,
    ) -> None:
        """Like `submit`, but calls `report`, one event loop iteration sooner than a future."""
        operation = Operation(
            work, mode, run, alone or run is None, asyncio.get_running_loop(), report
        )
        with self._starting:
            self.thread_for(mode, run).put(operation)

    def close(self) -> None:
        """Finish the queued work and disconnect. A later operation connects again."""
        self.suspend()
        self.resume()
        self.owners.close()

    def suspend(self) -> None:
        """Disconnect, and accept no work until `resume`. No connection may span a fork."""
        self._starting.acquire()
        for thread in self._threads:
            thread.stop()

    def resume(self) -> None:
        self._starting.release()


class _Reporter:
    """Calls `report` of finished operations on their event loops, in order and a few at a time.

    If one commit woke a thousand runs at once, no run could send its model request until every run
    had prepared one. The CPU would then be idle while all the runs waited for replies.
    """

    def __init__(self) -> None:
        self._unreported: dict[asyncio.AbstractEventLoop, deque[Operation]] = {}
        """A loop has an entry while `_report_some` is scheduled. Only that loop uses its entry."""

    def schedule(self, operations: list[Operation]) -> None:
        """Any thread may call this."""
        by_loop: dict[asyncio.AbstractEventLoop, list[Operation]] = {}
        for operation in operations:
            by_loop.setdefault(operation.loop, []).append(operation)
        for loop, finished in by_loop.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._add, loop, finished)

    def _add(self, loop: asyncio.AbstractEventLoop, operations: list[Operation]) -> None:
        if loop in self._unreported:
            self._unreported[loop] += operations
        else:
            self._unreported[loop] = deque(operations)
            self._report_some(loop)

    def _report_some(self, loop: asyncio.AbstractEventLoop) -> None:
        unreported = self._unreported[loop]
        try:
            for _ in range(min(len(unreported), REPORTS_PER_LOOP_ITERATION)):
                operation = unreported.popleft()
                operation.report(operation)
        finally:  # The rest must be reported even if a subscriber raises `SystemExit`.
            if unreported:
                loop.call_soon(self._report_some, loop)
            else:
                del self._unreported[loop]


def _settle(future: "asyncio.Future[Any]", operation: Operation) -> None:
    if future.done():
        return
    if operation.error:
        future.set_exception(operation.error)
    else:
        future.set_result(operation.result)


def _settle_each(futures: "list[asyncio.Future[Any]]", operation: Operation) -> None:
    results = [operation.error] * len(futures) if operation.error else operation.result
    for future, result in zip(futures, results, strict=True):
        if not future.done():
            (future.set_exception if isinstance(result, Exception) else future.set_result)(result)
