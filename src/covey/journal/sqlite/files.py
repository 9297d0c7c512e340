"""A journal's files, and what can be told from them before the database is opened."""

import contextlib
import os
import sqlite3
from pathlib import Path

from covey.types.errors import JournalError

APPLICATION_ID = 0x636F7679  # "covy"
BACKUP_ID = 0x636F7662  # "covb", until the backup is first opened as a journal.
MIN_BYTES = 512  # SQLite's smallest page.
SUFFIXES = ("wal", "shm", "journal", "key", "key.new", "owners", "new")


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}-{suffix}")


def make_private_folder(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.name == ".covey":
        (folder / ".gitignore").write_text("*\n")


def create(path: Path) -> None:
    """Create the file if it is missing. A `-new` marker file exists until it has its tables."""
    if path.exists():
        return
    make_private_folder(path.parent)
    beside(path, "new").touch()
    # Open only a new file: closing a file drops every lock that this process holds on it.
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))


def finish_creating(path: Path) -> None:
    with contextlib.suppress(OSError):  # Usually there is none.
        beside(path, "new").unlink()


def was_used(path: Path) -> bool:
    """True only if the database had its tables before this call, whatever other processes do.

    The key file and the owners' folder are made after the tables. They may be left from a journal
    that was deleted on purpose, but then `-new` exists until the new journal has its tables.
    """
    has_traces = beside(path, "key").exists() or beside(path, "owners").exists()
    return has_traces and not beside(path, "new").exists()


def emptied(path: Path) -> JournalError:
    return JournalError(
        f"the journal {path} is empty, but the files beside it show that it has been used. As a "
        "new journal it would forget what was done, so covey has not changed it. Restore a backup, "
        "or delete that file to start a new journal."
    )


def is_backup(path: Path) -> bool:
    """Reads only the file, and ignores any write-ahead log beside it."""
    try:
        uri = f"{path.absolute().as_uri()}?immutable=1&mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as db:
            return db.execute("PRAGMA application_id").fetchall() == [(BACKUP_ID,)]
    except sqlite3.Error:
        return False


def refuse_stale_log(path: Path) -> None:
    """SQLite would write the pages of the old journal's log over those of a restored backup."""
    log = beside(path, "wal")
    if log.exists() and is_backup(path):
        raise JournalError(
            f"{path} is a restored backup, but {log.name} is left from the journal that it "
            f"replaced. Stop what uses the journal, and move {log.name} and {path.name}-shm away."
        )
