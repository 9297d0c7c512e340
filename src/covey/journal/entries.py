"""A run's rows in the `events` table: signed as a chain, and encrypted if the journal is.

Each entry is signed together with the previous signature. Only the last signature, the head, is
stored whole. Each entry stores a short tag, which shows where the chain breaks but is too short to
sign with. So an attacker who removes the last entries cannot restore the earlier head.
"""

import hmac
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from covey.journal.codec import Row, name_of
from covey.journal.connection import Db
from covey.journal.errors import Tampered
from covey.journal.keyring import Cell

TAG = 8
PAGE = 1000
NO_HEAD = bytes(32)
DAMAGE = (ValueError, LookupError, TypeError)
_NAMES_PER_QUERY = 100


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
    texts: dict[str, str] = {}
    for row, signature in zip(rows, signatures, strict=True):
        place = f"{number}/{row.seq}"
        step, data = seal(row.step, place), seal(row.data, place)
        cells.append((number, row.seq, row.at, row.type, step, data, signature[:TAG]))
        texts |= row.texts
    if texts:
        keep_texts(db, number, texts)
    db.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?)", cells)


def keep_texts(db: Db, number: int, texts: Mapping[str, str]) -> None:
    """Store texts by hash. Uses are written first, so that a concurrent purge keeps the texts."""
    keyring = db.keyring
    hashes = {keyring.seal_name(hash): hash for hash in texts}
    uses = [(number, name) for name in hashes]
    db.executemany("INSERT INTO text_uses VALUES (?, ?) ON CONFLICT DO NOTHING", uses)
    stored, new = dict(_stored_texts(db, list(hashes))), []
    for name, hash in hashes.items():
        if name not in stored:
            new.append((name, keyring.seal_long(texts[hash], hash)))
        elif not _opens_as(db, stored[name], hash, texts[hash]):
            # Repair the text. Runs share texts, so it would damage every later run that uses it.
            body = keyring.seal_long(texts[hash], hash)
            db.execute("UPDATE texts SET body = ? WHERE hash = ?", (body, name))
    db.executemany("INSERT INTO texts VALUES (?, ?) ON CONFLICT DO NOTHING", new)


def _stored_texts(db: Db, names: Sequence[Cell | None]) -> Iterator[tuple[Cell | None, Cell]]:
    for start in range(0, len(names), _NAMES_PER_QUERY):
        some = names[start : start + _NAMES_PER_QUERY]
        marks = ", ".join("?" * len(some))
        yield from db.execute(f"SELECT hash, body FROM texts WHERE hash IN ({marks})", some)


def _opens_as(db: Db, body: Cell, hash: str, expected: str) -> bool:
    try:
        return db.keyring.open(body, hash) == expected
    except DAMAGE:
        return False


def text(db: Db, hash: str) -> str:
    found = db.execute("SELECT body FROM texts WHERE hash = ?", (db.keyring.seal_name(hash),))
    return db.keyring.open(found.fetchall()[0][0], hash)


def verified_text(db: Db, hash: str) -> str:
    if name_of(found := text(db, hash)) != hash:
        raise Tampered("a text in it was changed")
    return found


class Page:
    """Consecutive entries of a run. Reading a damaged entry raises an error in `DAMAGE`."""

    def __init__(
        self, db: Db, number: int, first: int, last: int, read_text: Callable[[Db, str], str] = text
    ) -> None:
        self._keyring, self._number = db.keyring, number
        self._texts: dict[str, str] = {}
        self._read_text = partial(read_text, db)
        query = "SELECT seq, at, type, step, data, tag FROM events"
        rows = db.execute(f"{query} WHERE run = ? AND seq BETWEEN ? AND ?", (number, first, last))
        self._cells = {row[0]: row for row in rows.fetchall()}

    def __contains__(self, seq: int) -> bool:
        return seq in self._cells

    def row(self, seq: int) -> Row:
        _, at, type, step, data, _ = self._cells[seq]
        keyring, place = self._keyring, f"{self._number}/{seq}"
        return Row(seq, at, type, keyring.open(step, place), keyring.open(data, place))

    def is_signed(self, seq: int, signature: bytes) -> bool:
        return hmac.compare_digest(signature[:TAG], self._cells[seq][-1])

    def text(self, hash: str) -> str:
        if hash not in self._texts:
            self._texts[hash] = self._read_text(hash)
        return self._texts[hash]


def signature_of(db: Db, head: bytes, run: str, row: Row) -> bytes:
    fields = (
        f"entry {run} {row.seq} {float(row.at)!r} {row.type} {len(row.step)} {row.step}{row.data}"
    )
    return db.keyring.sign(head + fields.encode())
