"""Copies a journal that is in use to one file, with its key beside it."""

import contextlib
import os
import sqlite3
import tempfile
from pathlib import Path

from covey.journal.errors import Damaged
from covey.journal.sqlite.connection import BUSY_SECONDS
from covey.journal.sqlite.files import BACKUP_ID, SUFFIXES, beside, is_backup
from covey.journal.sqlite.key_file import write_privately
from covey.types.errors import ConfigError, JournalError


def write_backup(journal: Path, key: bytes | None, target: Path) -> list[Path]:
    """`target` is replaced whole or not at all. This blocks."""
    try:
        _require_replaceable(journal.resolve(), key, target)
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".covey-backup-", dir=target.parent) as folder:
            _copy(journal, draft := Path(folder, "journal.db"))
            if key:  # The key goes first, so that no backup is ever without it.
                write_privately(beside(draft, "key"), key)
                beside(draft, "key").replace(beside(target, "key"))
            draft.replace(target)
        _sync(target.parent)
    except (sqlite3.Error, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise JournalError(f"cannot back up the journal {journal} to {target}: {cause}") from error
    return [target, beside(target, "key")] if key else [target]


def _require_replaceable(journal: Path, key: bytes | None, target: Path) -> None:
    if target.resolve() in (journal, *(beside(journal, suffix) for suffix in SUFFIXES)):
        problem = "is one of the journal's own files"
    elif target.is_dir():
        problem = "is a folder"
    elif target.exists() and not is_backup(target):
        problem = "exists, and is not an earlier backup"
    elif (key_file := beside(target, "key")).exists() and not _holds(key_file, key):
        problem = f"has another journal's key beside it, in {key_file.name}"
    else:
        return
    raise ConfigError(f"{target} {problem}. Choose another file name.")


def _holds(file: Path, key: bytes | None) -> bool:
    return key is not None and file.stat().st_size == len(key) and file.read_bytes() == key


def _copy(journal: Path, draft: Path) -> None:
    draft.touch(0o600)
    with (
        contextlib.closing(sqlite3.connect(journal, timeout=BUSY_SECONDS)) as source,
        contextlib.closing(sqlite3.connect(draft, isolation_level=None)) as copy,
    ):
        source.backup(copy)  # In one step, which reads one snapshot and blocks no writer.
        copy.execute("PRAGMA journal_mode = DELETE").fetchall()  # All of it is in the one file.
        copy.execute("PRAGMA synchronous = FULL")
        copy.execute(f"PRAGMA application_id = {BACKUP_ID}")
        (verdict,) = copy.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise Damaged(f"the journal {journal} is damaged: {verdict}. No backup was written.")


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every system can open or sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
