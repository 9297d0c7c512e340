"""Opens a journal's file: creates it, or brings it up to date, and finds its keys."""

import contextlib
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from covey.journal import signed
from covey.journal.keyring import EncryptionSettings, Keyring
from covey.journal.passphrase import unlock
from covey.journal.schema import FORMAT, MIGRATIONS, require_readable
from covey.journal.sqlite import files
from covey.journal.sqlite.files import APPLICATION_ID, BACKUP_ID
from covey.types.clock import Clock
from covey.types.errors import JournalError

BUSY_SECONDS = 60

logger = logging.getLogger("covey")

SCRUB_MILLISECONDS = 5000


class Connection(sqlite3.Connection):
    keyring: Keyring
    clock = Clock()
    for_update = ""
    among = among_numbers = "IN (SELECT value FROM json_each(?))"
    like = "LIKE"

    def __del__(self) -> None:
        """An in-memory database stays open after its runtime closes. Python 3.13 would warn."""
        with contextlib.suppress(sqlite3.ProgrammingError):  # It could not be opened.
            self.close()

    def at_commit(self, query: str, rows: Iterable[Sequence[Any]]) -> None:
        self.executemany(query, rows)

    def lock(self, name: str) -> None:
        pass

    def table_names(self) -> set[str]:
        return {name for (name,) in self.execute("SELECT name FROM sqlite_master")}

    def lock_table(self, table: str) -> None:
        pass

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self.execute("BEGIN")
        with self:
            yield

    def data_version(self) -> object:
        return self.execute("PRAGMA data_version").fetchone(), self.total_changes

    def damage(self) -> str | None:
        (verdict,) = self.execute("PRAGMA quick_check(1)").fetchone()
        return None if verdict == "ok" else verdict

    def scrub(self) -> bool:
        # The log holds the old pages. Emptying it blocks writers while it waits for readers.
        (usual,) = self.execute("PRAGMA busy_timeout").fetchone()
        self.execute(f"PRAGMA busy_timeout = {SCRUB_MILLISECONDS}")
        try:
            is_busy, *_ = self.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        finally:
            self.execute(f"PRAGMA busy_timeout = {usual}")
        if is_busy:
            logger.warning("erased data stays in the journal's log while another program reads it")
        return not is_busy

    @contextlib.contextmanager
    def syncing(self) -> Iterator[None]:
        """Commits inside this block are flushed to the disk."""
        self.execute("PRAGMA synchronous = FULL")
        try:
            yield
        finally:
            self.execute("PRAGMA synchronous = NORMAL")

    def writing(self) -> contextlib.AbstractContextManager[Any]:
        """Begin a write, which the `with` block around this call commits or rolls back."""
        self.execute("BEGIN IMMEDIATE")
        return self


def connect(path: Path | None, encryption: EncryptionSettings) -> Connection:
    was_used = False
    if path:
        files.create(path)
        was_used = files.was_used(path)  # Asked before the format is read: see `was_used`.
        if was_used and path.stat().st_size < files.MIN_BYTES:
            raise files.emptied(path)  # Before SQLite opens it, which would delete its WAL.
        files.refuse_stale_log(path)
    name = str(path or ":memory:")
    db = sqlite3.connect(
        name,
        timeout=BUSY_SECONDS,
        isolation_level=None,
        check_same_thread=False,
        factory=Connection,
    )
    # Invalid UTF-8 then fails only the damaged entry, and not the whole query that reads it.
    db.text_factory = lambda data: data.decode(errors="surrogateescape")
    try:
        version = format_of(db, name)
        if path and was_used and not version:
            raise files.emptied(path)
        if db.execute("PRAGMA application_id").fetchall() == [(BACKUP_ID,)]:
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")  # Before it gets a WAL.
        _use_wal(db)
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA secure_delete = ON")
        if not version:
            migrate(db, name)
        if path is None:
            db.keyring = Keyring(os.urandom(32), encryption.secrets)
        else:
            files.finish_creating(path)
            db.keyring = unlock(db, name, encryption, db.writing) or Keyring(
                files.beside(path, "key"), encryption.secrets
            )
            migrate(db, name, upgrade=partial(signed.upgrade, db))
    except BaseException:
        db.close()
        raise
    return db


def format_of(db: sqlite3.Connection, path: str, newest: int = FORMAT) -> int:
    """The file's format, 0 if it is empty. Reads only, so a file that is refused is untouched."""
    version, application, tables = db.execute(
        "SELECT user_version, application_id, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_user_version, pragma_application_id"
    ).fetchone()
    if application not in (APPLICATION_ID, BACKUP_ID) and (tables or application):
        raise JournalError(
            f"{path} is another program's database, not a covey journal. Set another `journal`."
        )
    require_readable(path, version, newest)
    return int(version)


def migrate(
    db: sqlite3.Connection,
    path: str,
    migrations: Sequence[Sequence[str]] = MIGRATIONS,
    upgrade: Callable[[int], None] = lambda version: None,
) -> None:
    """Bring the file up to date in one transaction: all of it happens, or none.

    `upgrade` gets the format that the file had, and does what SQL alone cannot.
    """
    if format_of(db, path, len(migrations)) == len(migrations):
        return
    db.execute("BEGIN IMMEDIATE")
    with db:
        # Read again under the lock, since another process may have done it meanwhile.
        version = format_of(db, path, len(migrations))
        for migration in migrations[version:]:
            for statement in migration:
                db.execute(statement)
        upgrade(version)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {len(migrations)}")


def _use_wal(db: Connection) -> None:
    # SQLite's busy timeout does not apply when several processes switch a new file to WAL at once.
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
