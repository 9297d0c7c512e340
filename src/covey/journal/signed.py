"""Signatures of the cells that a run acts on besides its events.

These cells are answers, signals, receipts, board entries and memories. A row's `signature`
column holds one tag for each key that has signed it, so a lost key still works if it is restored.
"""

import hmac
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from covey.journal.connection import Db
from covey.journal.errors import DAMAGE, Tampered
from covey.journal.keyring import Cell, Keyring
from covey.journal.schema import FIRST_WITH_SIGNED_CELLS, SEALED, SEALED_NAMES

TABLES = ("approvals", "signals", "receipts", "board_entries", "memories")
_TAG = 16


def tag(keyring: Keyring, table: str, place: str, text: str) -> bytes:
    return keyring.sign(f"cell {table} {len(place)} {place}{text}".encode())[:_TAG]


def seal(keyring: Keyring, table: str, place: str, text: str) -> tuple[Cell, bytes]:
    """The cell and its signature."""
    return keyring.seal(text, place), tag(keyring, table, place, text)


def verified(keyring: Keyring, table: str, place: str, cell: Cell, signature: bytes | None) -> str:
    """The cell's text, or an error in `DAMAGE`. Nothing is checked if the key file is missing."""
    text = keyring.open(cell, place)
    if keyring.has_key:
        wanted, tags = tag(keyring, table, place, text), signature or b""
        starts = range(0, len(tags), _TAG)
        if not any(hmac.compare_digest(wanted, tags[at : at + _TAG]) for at in starts):
            raise Tampered("its signature does not match")
    return text


def yes_token(keyring: Keyring, run: str) -> int:
    """What `runs.yes` holds for a run with `--yes`. One changed bit must not approve anything."""
    return int.from_bytes(keyring.sign(f"yes {run}".encode())[:7])


def upgrade(db: Db, version: int) -> None:
    """Sign the rows of a format without signatures. If the key is lost, `ensure_key` does so."""
    if 0 < version < FIRST_WITH_SIGNED_CELLS and db.keyring.has_key:
        sign_all(db)


def sign_all(db: Db) -> None:
    """Sign all rows in their current state, after a migration or the loss of the key."""
    for table in TABLES:
        condition = " AND ".join(f"{column} = ?" for column in _columns(table)[1])
        signed = []
        for key, cell, signature in _rows(db, table):
            with suppress(*DAMAGE):  # A row that cannot be read stays refused.
                place = _place(db.keyring, table, key)
                new = tag(db.keyring, table, place, db.keyring.open(cell, place))
                signed.append(((signature or b"") + new, *key))
        db.executemany(f"UPDATE {table} SET signature = ? WHERE {condition}", signed)
    for (run,) in db.execute("SELECT id FROM runs WHERE yes = 1").fetchall():
        db.execute("UPDATE runs SET yes = ? WHERE id = ?", (yes_token(db.keyring, run), run))


def problems(db: Db) -> list[str]:
    """The rows that do not verify."""
    found = []
    for table in TABLES:
        for key, cell, signature in _rows(db, table):
            place = "?"
            try:
                verified(
                    db.keyring, table, place := _place(db.keyring, table, key), cell, signature
                )
            except DAMAGE:
                found.append(f"in the table {table}, {place} was changed")
    return found


def _columns(table: str) -> tuple[str, tuple[str, ...]]:
    """The signed column, and the columns that identify a row."""
    return next((column, key) for name, column, key in SEALED if name == table)


def _rows(db: Db, table: str) -> Iterator[tuple[list[Any], Cell, bytes | None]]:
    column, key_columns = _columns(table)
    query = f"SELECT {', '.join(key_columns)}, {column}, signature FROM {table}"
    for *key, cell, signature in db.execute(f"{query} WHERE {column} IS NOT NULL"):
        yield key, cell, signature


def _place(keyring: Keyring, table: str, key: list[Any]) -> str:
    parts = zip(_columns(table)[1], key, strict=True)
    return "/".join(
        str(keyring.open_name(cell) if (table, column) in SEALED_NAMES else cell)
        for column, cell in parts
    )
