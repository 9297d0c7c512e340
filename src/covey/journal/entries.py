"""A run's rows in the `events` table: signed as a chain, and encrypted if the journal is.

Each entry is signed together with the previous signature. Only the last signature, the head, is
stored whole. Each entry stores a short tag, which shows where the chain breaks but is too short to
sign with. So an attacker who removes the last entries cannot restore the earlier head.
"""

import hmac
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from covey.journal import texts
from covey.journal.codec import Row
from covey.journal.connection import Db
from covey.journal.keyring import Cell
from covey.journal.references import Texts, Unpacker
from covey.journal.shared_cache import SharedValueCache

TAG = 8
PAGE = 1000
NO_HEAD = bytes(32)
_COLUMNS = "seq, at, type, step, data, tag"


@dataclass(frozen=True, slots=True)
class Verification:
    entries: int
    problem: str | None = None
    """What is wrong with the first entry that does not verify."""
    key_was_lost: bool = False
    """The only problem is that the first entries cannot be checked. The run can continue."""


def sign(db: Db, run: str, head: bytes, rows: Sequence[Row]) -> list[bytes]:
    """The signature of each row. `head` is the signature of the entry before the first row."""
    return [head := signature_of(db, head, run, row) for row in rows]


def write(db: Db, number: int, rows: Sequence[Row], signatures: Sequence[bytes]) -> None:
    seal, cells = db.keyring.seal, []
    used: Texts = {}
    is_plain = db.keyring.is_stored_as_given("".join([row.step + row.data for row in rows]))
    for row, signature in zip(rows, signatures, strict=True):
        step: Cell = row.step
        data: Cell = row.data
        if not is_plain:
            place = f"{number}/{row.seq}"
            step, data = seal(row.step, place), seal(row.data, place)
        cells.append((number, row.seq, row.at, row.type, step, data, signature[:TAG]))
        used |= row.texts
    if used:
        texts.keep(db, number, used)
    db.at_commit("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?)", cells)


def cells_between(db: Db, number: int, first: int, last: int) -> list[Any]:
    query = f"SELECT {_COLUMNS} FROM events WHERE run = ? AND seq BETWEEN ? AND ?"
    return db.execute(query, (number, first, last)).fetchall()


def cells_of_runs(db: Db, numbers: Sequence[int]) -> dict[int, list[Any]]:
    """All entries of these runs, by the run's number."""
    found: dict[int, list[Any]] = {number: [] for number in numbers}
    query = f"SELECT run, {_COLUMNS} FROM events WHERE run {db.among_numbers}"
    for number, *cells in db.execute(query, (json.dumps(numbers),)).fetchall() if numbers else ():
        found[number].append(cells)
    return found


class Page:
    """Some entries of a run. Reading a damaged entry raises an error in `DAMAGE`."""

    def __init__(
        self,
        db: Db,
        number: int,
        cells: Sequence[Any],
        verified_cache: SharedValueCache | None = None,
    ) -> None:
        """With `verified_cache`, texts are checked against their hashes."""
        self._keyring, self._number = db.keyring, number
        read = partial(texts.read if verified_cache is None else texts.read_verified, db)
        self.texts = Unpacker(read, verified_cache or SharedValueCache())
        self._cells = {row[0]: row for row in cells}

    def __contains__(self, seq: int) -> bool:
        return seq in self._cells

    def row(self, seq: int) -> Row:
        _, at, type, step, data, _ = self._cells[seq]
        keyring, place = self._keyring, f"{self._number}/{seq}"
        return Row(seq, at, type, keyring.open(step, place), keyring.open(data, place))

    def is_signed(self, seq: int, signature: bytes) -> bool:
        return hmac.compare_digest(signature[:TAG], self._cells[seq][-1])


def signature_of(db: Db, head: bytes, run: str, row: Row) -> bytes:
    fields = (
        f"entry {run} {row.seq} {float(row.at)!r} {row.type} {len(row.step)} {row.step}{row.data}"
    )
    return db.keyring.sign(head + fields.encode())
