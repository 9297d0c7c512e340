"""One thread and one connection per journal."""

import asyncio
import contextlib
import sqlite3
from pathlib import Path

from covey.journal.connection import Db
from covey.journal.database import ConnectionThread, Database, Mode, Operation
from covey.journal.keyring import EncryptionSettings
from covey.journal.passphrase import holds_anything
from covey.journal.sqlite.backup import write_backup
from covey.journal.sqlite.connection import BUSY_SECONDS, Connection, connect
from covey.journal.sqlite.key_file import ensure_key
from covey.journal.sqlite.locks import FileLocks
from covey.types.clock import Clock
from covey.types.errors import ConfigError, JournalError


class Sqlite(Database):
    """`path` None keeps everything in memory."""

    def __init__(self, path: Path | None, encryption: EncryptionSettings, clock: Clock) -> None:
        self._only = _SqliteThread(path, encryption, clock)
        super().__init__(self._only.journal, FileLocks(path), [self._only], clock)
        self.path = path

    @property
    def exists(self) -> bool:
        return self.path is not None and self.path.exists()

    def thread_for(self, mode: Mode, run: str | None) -> ConnectionThread:
        return self._only

    async def backup(self, target: Path) -> list[Path]:
        if self.path is None or not self.exists:
            raise ConfigError(f"there is nothing to back up: the journal ({self.name}) has no file")
        key = await self.submit(_key_in_file)
        # On a connection of its own, so that this process's runs go on writing too.
        return await asyncio.to_thread(write_backup, self.path, key, target)


def _key_in_file(db: Db) -> bytes | None:
    """None if the journal is encrypted, or has never been written."""
    return db.keyring.signing_key() if db.keyring.key_file and holds_anything(db) else None


def _commit(db: Connection, operations: list[Operation]) -> None:
    with db.writing():
        for operation in operations:
            operation.write(db)


class _SqliteThread(ConnectionThread):
    def __init__(self, path: Path | None, encryption: EncryptionSettings, clock: Clock) -> None:
        super().__init__(str(path or "in memory"))
        self._path, self._encryption, self._clock = path, encryption, clock
        self._db: Connection | None = None

    def read(self, operation: Operation) -> None:
        if self._db is None and self._path and not self._path.exists():
            # Read from an empty database, so that reading alone never creates a journal file.
            with contextlib.closing(self._connect(None)) as empty:
                operation.result = operation.work(empty)
        else:
            operation.result = operation.work(self._connection())

    def write(self, operations: list[Operation]) -> None:
        db = self._connection()
        ensure_key(db)
        db.keyring.signing_key()  # A damaged key must fail every operation before any writes.
        if "sync" in [operation.mode for operation in operations]:
            with db.syncing():
                _commit(db, operations)
        else:
            _commit(db, operations)

    def disconnect(self) -> None:
        if self._db and self._path:  # Closing an in-memory database would lose its runs.
            self._db.close()
            self._db = None

    def explained(self, error: Exception) -> Exception:
        if not isinstance(error, sqlite3.Error | OSError):
            return error
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            advice = (
                "It is damaged, or is not a journal. covey has not changed it: restore a backup, "
                "salvage it with `sqlite3 FILE .recover`, or move it away to start a new one."
            )
        elif name.startswith("SQLITE_BUSY"):
            advice = f"Another program has kept it locked for {BUSY_SECONDS} s."
        else:
            advice = (
                "Check that the disk has room and that the folder is writable. "
                "All that was recorded is kept, and runs can be resumed."
            )
        cause = error.strerror if isinstance(error, OSError) else error
        explained = JournalError(f"cannot use the journal {self.journal}: {cause}. {advice}")
        explained.__cause__ = error
        return explained

    def _connection(self) -> Connection:
        self._db = self._db or self._connect(self._path)
        return self._db

    def _connect(self, path: Path | None) -> Connection:
        db = connect(path, self._encryption)
        db.clock = self._clock
        return db
