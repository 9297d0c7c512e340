"""What the journal needs of a database: a few threads, each with a connection and a line of jobs.

All that is above this speaks one dialect of SQL, which both SQLite and PostgreSQL take.
"""

import asyncio
import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from covey.types.errors import ConfigError, CoveyError, JournalError

if TYPE_CHECKING:
    from covey.journal.keyring import Keyring
    from covey.journal.owners import Owners

T = TypeVar("T")
Mode = Literal["read", "write", "sync"]


class Tampered(ValueError):
    pass


class Damaged(JournalError):
    """A part of the journal is not as it was written. Trying again does not help."""


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...
    def __iter__(self) -> Iterator[Any]: ...
    def close(self) -> None: ...


class Db(Protocol):
    """A connection. SQLite has one writer at a time, so its locks need do nothing."""

    keyring: "Keyring"
    for_update: str
    """Ends a query whose rows must not change before this transaction has."""
    among: str
    """Follows a column, and takes a JSON array of texts."""
    like: str
    """The operator that ignores case."""

    def execute(self, query: str, values: Sequence[Any] = (), /) -> Rows: ...
    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> object: ...

    def lock(self, name: str) -> None:
        """In a write, wait until no other transaction has asked for this name."""

    def lock_table(self, table: str) -> None:
        """Keep other transactions from writing to it."""

    def transaction(self) -> contextlib.AbstractContextManager[object]:
        """For work outside `Database.submit`'s own writes. Its queries all see one moment."""

    def pulse(self) -> object:
        """A value that changes whenever any process has written."""

    def damage(self) -> str | None:
        """What a thorough check of the database finds, if anything."""

    def scrub(self) -> None:
        """After an erasure has been committed, drop the copies that can be dropped."""


@dataclass(slots=True)
class Operation:
    work: Callable[[Db], Any]
    mode: Mode
    alone: bool
    loop: asyncio.AbstractEventLoop
    report: Callable[["Operation"], None]
    """Called on that loop when the job is done."""
    result: Any = None
    error: BaseException | None = None

    def write(self, db: Db) -> None:
        try:
            self.result, self.error = self.work(db), None
        except CoveyError as refusal:
            self.error = refusal


class ConnectionThread(ABC):
    """One thread and its connection. Writes that queue up are offered one commit."""

    def __init__(self, journal: str) -> None:
        self.journal = journal
        self._jobs: SimpleQueue[Operation | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    @abstractmethod
    def read(self, operation: Operation) -> None: ...

    @abstractmethod
    def write(self, jobs: list[Operation]) -> None: ...

    @abstractmethod
    def disconnect(self) -> None: ...

    @abstractmethod
    def explained(self, error: Exception) -> Exception:
        """A `JournalError` for an error of the database's own, and any other as it is."""

    def put(self, operation: Operation) -> None:
        self._jobs.put(operation)
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="journal", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        if self._thread:
            self._jobs.put(None)
            self._thread.join()
            self._thread = None

    def _serve(self) -> None:
        while self._serve_some():
            pass
        self.disconnect()

    def _serve_some(self) -> bool:
        batch = [self._jobs.get()]
        while not self._jobs.empty():
            batch.append(self._jobs.get())
        reads: list[Operation] = []
        writes: list[Operation] = []
        for operation in filter(None, batch):
            (reads if operation.mode == "read" else writes).append(operation)
        if writes:
            self.attempt(writes, self.write)
            _hand_back(writes)
        if reads:
            for operation in reads:
                self.attempt([operation], lambda jobs: self.read(*jobs))
            _hand_back(reads)
        return batch[-1] is not None

    def attempt(self, jobs: list[Operation], run: Callable[[list[Operation]], None]) -> None:
        try:
            run(jobs)
        except Exception as error:
            for operation in jobs:
                operation.error = self._worded(error)

    def _worded(self, error: Exception) -> Exception:
        if isinstance(error, UnicodeEncodeError):
            return ConfigError(f"{error.object!r} is not valid text")
        if isinstance(error, Tampered):
            damaged = f"the journal {self.journal} is damaged"
            return Damaged(f"{damaged}: {error}. Restore a backup.")
        return self.explained(error)


class Database(ABC):
    """Connects on first use."""

    def __init__(self, name: str, owners: "Owners", lanes: Sequence[ConnectionThread]) -> None:
        self.name = name
        """For people, so with no password."""
        self.owners = owners
        self.path: Path | None = None
        self._lanes = lanes
        self._starting = threading.Lock()

    @property
    def exists(self) -> bool:
        """False if a write would be the first thing to outlast this process."""
        return True

    @abstractmethod
    def lane(self, mode: Mode, run: str | None) -> ConnectionThread: ...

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
        """Writes for one `run`, or for none, keep their order. `sync` ones reach the disk itself.

        A write may be tried more than once, and takes effect once. It may refuse by raising a
        `CoveyError`, but only before it has changed anything: others share its transaction.
        One for a run locks nothing but that run, unless it asks to be `alone`.
        """
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.queue(work, partial(_settle, future), mode, run=run, alone=alone)
        return future

    def queue(
        self,
        work: Callable[[Db], object],
        report: Callable[[Operation], None],
        mode: Mode,
        *,
        run: str | None,
        alone: bool,
    ) -> None:
        """As `submit`, for a caller whom a future would tell one turn of the loop later."""
        operation = Operation(work, mode, alone or run is None, asyncio.get_running_loop(), report)
        with self._starting:
            self.lane(mode, run).put(operation)

    def close(self) -> None:
        """Finish what is queued and disconnect. A later job connects again."""
        self.suspend()
        self.go_on()
        self.owners.close()

    def suspend(self) -> None:
        """Disconnect, and accept no job until `go_on`. No connection may be open across a fork."""
        self._starting.acquire()
        for thread in self._lanes:
            thread.stop()

    def go_on(self) -> None:
        self._starting.release()


def _hand_back(jobs: list[Operation]) -> None:
    by_loop: dict[asyncio.AbstractEventLoop, list[Operation]] = {}
    for operation in jobs:
        by_loop.setdefault(operation.loop, []).append(operation)
    for loop, finished in by_loop.items():
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_report, finished)


def _report(jobs: list[Operation]) -> None:
    rest = iter(jobs)
    try:
        for operation in rest:
            operation.report(operation)
    except BaseException:  # Such as a subscriber's exit. The others would wait for ever.
        operation.loop.call_soon(_report, list(rest))
        raise


def _settle(future: "asyncio.Future[Any]", operation: Operation) -> None:
    if future.done():
        return
    if operation.error:
        future.set_exception(operation.error)
    else:
        future.set_result(operation.result)
