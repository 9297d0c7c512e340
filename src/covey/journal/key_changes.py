"""Lets runs continue after the signing key was lost.

The old signatures can no longer be checked. So the new key signs each run in its current state, and
any later change is detected. The old signatures stay, in case the old key is restored.
"""

import hashlib
import hmac
from contextlib import suppress
from dataclasses import astuple, dataclass

from covey.journal.connection import Db
from covey.journal.entries import NO_HEAD, PAGE, Page, cells_between, signature_of
from covey.journal.errors import DAMAGE


@dataclass(frozen=True, slots=True)
class KeyChange:
    """How far a run had got when the key was replaced."""

    seq: int
    head: bytes
    """The old key's signature of entry `seq`, from which the chain continues."""
    digest: bytes
    """`digest_of` the signature that the new key gives that entry."""


def digest_of(signature: bytes) -> bytes:
    return hashlib.sha256(signature).digest()


def record(db: Db) -> None:
    """Sign every run in its current state. `db.keyring` must already have the new key."""
    db.execute("DELETE FROM key_changes")
    for run, number, seq, head in db.execute("SELECT id, number, seq, head FROM runs").fetchall():
        with suppress(*DAMAGE):  # A run that cannot be read stays refused.
            change = KeyChange(seq, head, digest_of(_signed_again(db, run, number, seq)))
            cells = (number, *astuple(change), _signature(db, run, change))
            db.execute("INSERT INTO key_changes VALUES (?, ?, ?, ?, ?)", cells)


def find(db: Db, run: str, number: int) -> KeyChange | None:
    query = "SELECT seq, head, digest, signature FROM key_changes WHERE run = ?"
    for *cells, signature in db.execute(query, (number,)).fetchall():
        with suppress(*DAMAGE):
            if hmac.compare_digest(signature, _signature(db, run, change := KeyChange(*cells))):
                return change
    return None


def _signed_again(db: Db, run: str, number: int, last: int) -> bytes:
    head = NO_HEAD
    for first in range(1, last + 1, PAGE):
        page = Page(
            db, number, cells_between(db, number, first, end := min(first + PAGE - 1, last))
        )
        for seq in range(first, end + 1):
            head = signature_of(db, head, run, page.row(seq))
    return head


def _signature(db: Db, run: str, change: KeyChange) -> bytes:
    return db.keyring.sign(f"key change {run} {change.seq} ".encode() + change.head + change.digest)
