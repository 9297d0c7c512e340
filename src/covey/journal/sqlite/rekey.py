"""Encrypts a journal, or moves it to another key, in one transaction."""

import contextlib
import sqlite3
from pathlib import Path

from covey.journal.keyring import OLD_KEY_VARIABLE, Cell, EncryptionSettings
from covey.journal.passphrase import new_keys
from covey.journal.schema import SEALED, SEALED_NAMES
from covey.journal.sqlite.connection import connect
from covey.journal.sqlite.key_file import ensure_key
from covey.types.errors import ConfigError, JournalError


def rekey(path: Path, old: str | None, new: str) -> None:
    """The signing key stays, so that earlier runs still verify. This blocks."""
    try:
        _rekey(path, old, new)
    except (sqlite3.Error, OSError) as error:
        raise JournalError(
            f"cannot rekey the journal {path}: {error}. Try covey doctor."
        ) from error


def _rekey(path: Path, old: str | None, new: str) -> None:
    with contextlib.closing(
        connect(path, EncryptionSettings(old, variable=OLD_KEY_VARIABLE))
    ) as db:
        ensure_key(db)
        before = db.keyring
        try:
            # This fails while any other connection is open, since that would still use the old
            # keys.
            db.execute("PRAGMA busy_timeout = 0")
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            db.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError:
            raise ConfigError(f"the journal {path} is in use. Stop what uses it first.") from None
        with db:
            after = new_keys(db, new, before.signing_key(), before.secrets)

            def content(cell: Cell, *columns: object) -> Cell:
                place = "/".join(map(str, columns))
                return after.seal(before.open(cell, place), place)

            db.create_function("content", -1, content)
            db.create_function("opened", 1, before.open_name)
            db.create_function("name", 1, lambda cell: after.seal_name(before.open_name(cell)))
            # Content first, since each cell is bound to its row's names, which change below.
            for table, column, place in SEALED:
                parts = (f"opened({p})" if (table, p) in SEALED_NAMES else p for p in place)
                change = f"{column} = content({column}, {', '.join(parts)})"
                db.execute(f"UPDATE {table} SET {change} WHERE {column} NOT NULL")
            for table, column in SEALED_NAMES:
                db.execute(f"UPDATE {table} SET {column} = name({column})")
        # Free pages and the write-ahead log still hold the data as it was before.
        db.execute("VACUUM")
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    if before.key_file:
        before.key_file.unlink(missing_ok=True)
