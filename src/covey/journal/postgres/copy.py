"""Copies a whole journal into PostgreSQL, in one transaction."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psycopg

from covey.journal.connection import Db
from covey.journal.errors import Tampered
from covey.journal.keyring import EncryptionSettings, Keyring
from covey.journal.owners import Owners
from covey.journal.passphrase import holds_anything, new_keys
from covey.journal.postgres.address import Address
from covey.journal.postgres.connection import Connection
from covey.journal.postgres.database import cause_of
from covey.journal.postgres.leases import Leases
from covey.journal.schema import SEALED, SEALED_NAMES
from covey.journal.sqlite.connection import connect
from covey.journal.sqlite.key_file import ensure_key
from covey.journal.sqlite.locks import FileLocks
from covey.types.errors import ConfigError, JournalError

# The target has its own keys, and the source's processes hold no pool slots there.
_LEFT_BEHIND = ("watchers", "keys", "pool_shares")
_IDLE_SECONDS = 3600


def copy(
    source: Path | Address, target: Address, old: EncryptionSettings, passphrase: str | None
) -> int:
    """Returns the number of runs. The signing key is copied, so they still verify. This blocks."""
    name = source.shown if isinstance(source, Address) else source
    try:
        with contextlib.ExitStack() as stack:
            origin, rows = _opened(source, old, stack)
            db = stack.enter_context(contextlib.closing(Connection(target, _IDLE_SECONDS)))
            if not (db.format() and holds_anything(db)):  # A target in use is not migrated.
                db.migrate()
            with db.writing():
                db.lock_table("runs")
                if holds_anything(db):
                    raise ConfigError(
                        f"{target.shown} holds a journal already. Copy into an empty database, "
                        "or end its URL with ?schema=NAME."
                    )
                return _fill(db, origin, rows, passphrase)
    except (psycopg.Error, sqlite3.Error, OSError, Tampered) as error:
        cause = cause_of(error, *(each for each in (source, target) if isinstance(each, Address)))
        raise JournalError(
            f"cannot copy {name} to {target.shown}: {cause}. No run was copied."
        ) from None


Reader = Callable[[str], Iterator[Sequence[Any]]]


def _opened(
    source: Path | Address, encryption: EncryptionSettings, stack: contextlib.ExitStack
) -> tuple[Db, Reader]:
    db: Db
    owners: Owners
    if isinstance(source, Address):
        db = server = stack.enter_context(contextlib.closing(Connection(source, _IDLE_SECONDS)))
        db.keyring, owners = server.open_journal(encryption), Leases(source, _IDLE_SECONDS)
        rows: Reader = server.stream
    else:
        db = file = stack.enter_context(contextlib.closing(connect(source, encryption)))
        ensure_key(file)
        owners, rows = FileLocks(source), file.execute
    stack.enter_context(db.transaction())
    for run, owner in db.execute("SELECT id, owner FROM runs WHERE owner IS NOT NULL").fetchall():
        if owners.alive(db, owner):
            raise ConfigError(f"run {run} is running. Stop what uses the journal, and copy again.")
    return db, rows


def _fill(db: Connection, origin: Db, rows: Reader, passphrase: str | None) -> int:
    signing = origin.keyring.signing_key()
    db.execute("DELETE FROM keys")
    db.execute("UPDATE covey_journal SET signing_key = ?", (None if passphrase else signing,))
    secrets = origin.keyring.secrets
    keyring = (
        new_keys(db, passphrase, signing, secrets) if passphrase else Keyring(signing, secrets)
    )
    # Events first: they list the secrets that the names in other tables may hold.
    for table, columns in sorted(_tables().items(), key=lambda each: each[0] != "events"):
        query = f"SELECT {', '.join(columns)} FROM {table}" + " ORDER BY rowid" * (
            table == "grants"
        )
        resealed = (_resealed(table, columns, row, origin.keyring, keyring) for row in rows(query))
        marks = ", ".join("?" * len(columns))
        db.executemany(f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})", resealed)
    for table in ("runs", "memories"):
        counter = f"pg_get_serial_sequence('{table}', 'number')"
        db.execute(f"SELECT setval({counter}, max(number)) FROM {table}")
    return int(db.execute("SELECT count(*) FROM runs").fetchone()[0])


def _tables() -> dict[str, list[str]]:
    with contextlib.closing(connect(None, EncryptionSettings())) as empty:
        names = empty.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {
            table: [row[1] for row in empty.execute(f"PRAGMA table_info({table})")]
            for (table,) in names
            if table not in _LEFT_BEHIND and not table.startswith("sqlite_")
        }


def _resealed(
    table: str, columns: Sequence[str], row: Sequence[Any], old: Keyring, new: Keyring
) -> list[Any]:
    cells = dict(zip(columns, row, strict=True))
    names = {column: old.open_name(cells[column]) for t, column in SEALED_NAMES if t == table}
    for sealed_table, column, where in SEALED:
        if sealed_table == table and cells[column] is not None:
            place = "/".join(str(names.get(part, cells[part])) for part in where)
            cells[column] = new.seal(old.open(cells[column], place), place)
    for column, name in names.items():
        cells[column] = new.seal_key(name) if column == "key" else new.seal_name(name)
    return list(cells.values())
