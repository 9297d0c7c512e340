"""Tells at once whether the process that owns a run is still alive.

Each process locks a file of its own, and the operating system drops the lock when the process
dies, however it dies. The files are empty SQLite databases, because SQLite's locks work alike on
every platform, between containers, and between two runtimes in one process.
"""

import contextlib
import sqlite3
import time
from pathlib import Path

from covey.journal.connection import Db
from covey.journal.owners import Owners


class FileLocks(Owners):
    def __init__(self, journal: Path | None) -> None:
        super().__init__()
        self._folder = journal and journal.with_name(f"{journal.name}-owners")
        self._lock: sqlite3.Connection | None = None

    def enrol(self) -> None:
        if self._folder and self._lock is None:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            _sweep(self._folder)
            lock = sqlite3.connect(
                self._folder / self.name, isolation_level=None, check_same_thread=False
            )
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
            self._lock = lock

    def is_present(self, db: Db, process: str) -> bool:
        return self._folder is not None and _locked(self._folder / process)

    def close(self) -> None:
        if self._lock and self._folder and not self.held:
            self._lock.close()
            self._lock = None
            (self._folder / self.name).unlink(missing_ok=True)

    def reset_after_fork(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None
        super().reset_after_fork()


def _sweep(folder: Path) -> None:
    for file in folder.iterdir():
        with contextlib.suppress(OSError):
            # A recent file may belong to a process that is about to lock it.
            if file.stat().st_mtime < time.time() - 60 and not _locked(file):
                file.unlink()


def _locked(file: Path) -> bool:
    try:
        uri = f"{file.as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True, timeout=0)) as db:
            db.execute("SELECT count(*) FROM sqlite_master")
    except sqlite3.OperationalError as error:
        return error.sqlite_errorname.startswith("SQLITE_BUSY")
    return False
