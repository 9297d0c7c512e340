"""A pool of connections, each with a thread. Operations survive a restart of the server."""

import contextlib
import itertools
import math
import secrets
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import psycopg

from covey.journal.appending import Append, RowUpdate
from covey.journal.database import ConnectionThread, Database, Mode, Operation
from covey.journal.keyring import EncryptionSettings, Keyring
from covey.journal.postgres.address import Address
from covey.journal.postgres.connection import Connection
from covey.journal.postgres.leases import Leases
from covey.types.clock import Clock
from covey.types.errors import ConfigError, JournalError

T = TypeVar("T")

READERS, RUN_WRITERS = 2, 4
# One writer makes the largest commits, which cost the least for each write. The next writer is used
# while a write has been under way for this long, as when it waits for a lock or a distant server.
SLOW_WRITE_SECONDS = 0.05
# How long to keep reconnecting to a server that has answered before, in seconds.
RECONNECT_TIMEOUT = 60
RETRY_SECONDS = 0.2
_CONFLICTS = (psycopg.errors.DeadlockDetected, psycopg.errors.SerializationFailure)


class Postgres(Database):
    def __init__(
        self, address: Address, encryption: EncryptionSettings, lease: float, clock: Clock
    ) -> None:
        self._schema = address.schema
        server = Server(address, encryption, lease, clock)
        self._shared, *others = threads = [
            _PostgresThread(server) for _ in range(1 + READERS + RUN_WRITERS)
        ]
        self._readers, self._writers = itertools.cycle(others[:READERS]), others[READERS:]
        super().__init__(address.shown, Leases(address, lease), threads, clock)

    def thread_for(self, mode: Mode, run: str | None) -> ConnectionThread:
        if mode == "read":
            return next(self._readers)
        if run is None:
            return self._shared
        for writer in self._writers:
            if writer.has_write_for(run):  # A run's writes must keep their order.
                return writer
        prompt = (writer for writer in self._writers if not writer.is_slow)
        return next(prompt, self._writers[hash(run) % RUN_WRITERS])

    async def backup(self, target: Path) -> list[Path]:
        raise ConfigError(
            f"{self.name} is on PostgreSQL, whose own tool makes a consistent backup while runs "
            f"go on: pg_dump --schema={self._schema} --format=custom --file=FILE DATABASE"
        )


class Server:
    def __init__(
        self, address: Address, encryption: EncryptionSettings, lease: float, clock: Clock
    ) -> None:
        self.address, self._encryption, self._lease = address, encryption, lease
        self._clock = clock
        self._opening = threading.Lock()
        self._keyring: Keyring | None = None
        self._down_since: float | None = None

    def connect(self) -> Connection:
        db = Connection(self.address, self._lease)
        db.clock = self._clock
        try:
            with self._opening:
                db.keyring = self._keyring = self._keyring or db.open_journal(self._encryption)
        except BaseException:
            db.close()
            raise
        return db

    def has_answered(self) -> None:
        self._down_since = None

    def is_worth_waiting_for(self) -> bool:
        """If the server has never answered, a wrong address is more likely than a restart."""
        self._down_since = self._down_since or time.monotonic()
        return self._keyring is not None and time.monotonic() < self._down_since + RECONNECT_TIMEOUT

    def explained(self, error: psycopg.Error) -> JournalError:
        cause = cause_of(error, self.address)
        advice = "All that was recorded is kept, and runs can be resumed."
        if self._keyring is None:
            advice = "Check `journal`, and that the server is up and lets this user in."
        return JournalError(f"cannot use the journal {self.address.shown}: {cause}. {advice}")


def cause_of(error: Exception, *addresses: Address) -> str:
    cause = " ".join(str(error).partition("\n")[0].split())
    for address in addresses:
        for password in address.passwords:
            cause = cause.replace(password, "***")
    return cause


def _update_rows_together(db: Connection, operations: list[Operation]) -> None:
    """Updates the rows of many runs with one statement, which saves a round trip for each run.

    Only a run's first operation qualifies, since its later operations depend on the result. An
    `Append` whose row is not updated here updates the row itself, or raises the reason.
    """
    by_query: defaultdict[str, list[tuple[Append, RowUpdate]]] = defaultdict(list)
    seen_runs: set[str | None] = set()
    for operation in operations:
        if isinstance(append := operation.work, Append):
            append.executed_update = None  # An earlier attempt may have been rolled back.
            with contextlib.suppress(JournalError):
                if operation.run not in seen_runs and (update := append.fast_path_update(db)):
                    by_query[update.query].append((append, update))
        seen_runs.add(operation.run)
    for query, appends in by_query.items():
        for position in db.update_each(query, [update.values for _, update in appends]):
            append, update = appends[position]
            append.executed_update = update


class _PostgresThread(ConnectionThread):
    def __init__(self, server: Server) -> None:
        super().__init__(server.address.shown)
        self._server = server
        self._db: Connection | None = None
        self._writer, self._commits = "", 0
        self._unwritten: Counter[str | None] = Counter()
        """How many queued writes each run has."""
        self._counting = threading.Lock()
        self._writing_since = math.inf

    @property
    def is_slow(self) -> bool:
        return time.monotonic() - self._writing_since > SLOW_WRITE_SECONDS

    def has_write_for(self, run: str) -> bool:
        return run in self._unwritten

    def put(self, operation: Operation) -> None:
        if operation.mode != "read":
            with self._counting:
                self._unwritten[operation.run] += 1
        super().put(operation)

    def read(self, operation: Operation) -> None:
        operation.result = self._with_retries(operation.work)

    def write(self, operations: list[Operation]) -> None:
        """Operations that lock more than their own run could deadlock in a shared transaction."""
        self._writing_since = time.monotonic()
        for alone, alike in itertools.groupby(operations, lambda operation: operation.alone):
            for group in [[operation] for operation in alike] if alone else [list(alike)]:
                self.attempt(group, self._commit)
        self._writing_since = math.inf
        with self._counting:
            self._unwritten -= Counter(operation.run for operation in operations)

    def _commit(self, operations: list[Operation]) -> None:
        self._writer = self._writer or secrets.token_hex(8)  # A new name after a fork.
        self._commits += 1
        try:
            self._with_retries(partial(self._transact, operations))
        except Exception:
            if len(operations) == 1 or self._db is None:
                raise
            for operation in operations:  # Retry singly, so that only the faulty one fails.
                self.attempt([operation], self._commit)

    def _transact(self, operations: list[Operation], db: Connection) -> None:
        with db.writing():
            # If a connection breaks during a commit, only this row tells whether it went through.
            is_new = db.execute(
                "INSERT INTO commits VALUES (?, ?, now()) ON CONFLICT (writer) DO UPDATE"
                " SET number = excluded.number, at = now() WHERE commits.number < excluded.number",
                (self._writer, self._commits),
            ).rowcount
            if is_new:
                _update_rows_together(db, operations)
                for operation in operations:
                    operation.write(db)

    def _with_retries(self, work: Callable[[Connection], T]) -> T:
        while True:
            try:
                self._db = self._db or self._server.connect()
                result = work(self._db)
            except _CONFLICTS:
                continue
            except psycopg.Error as error:
                # The broken connection may be the one that renews the lease, and not `self._db`.
                was_cut = isinstance(error, psycopg.OperationalError) and error.sqlstate is None
                if self._db and not (self._db.broken or was_cut):
                    raise
                self._drop()
                if not self._server.is_worth_waiting_for():
                    raise
                time.sleep(RETRY_SECONDS)
            else:
                self._server.has_answered()
                return result

    def disconnect(self) -> None:
        if self._db and self._commits:
            with contextlib.suppress(psycopg.Error):
                self._db.execute("DELETE FROM commits WHERE writer = ?", (self._writer,))
        self._drop()
        self._writer, self._commits = "", 0

    def _drop(self) -> None:
        if self._db:
            self._db.close()
            self._db = None

    def explained(self, error: Exception) -> Exception:
        return self._server.explained(error) if isinstance(error, psycopg.Error) else error
