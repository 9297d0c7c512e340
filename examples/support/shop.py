"""The shop's own database. It knows nothing of covey."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

_SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, user TEXT, item TEXT, paid_cents INT);
CREATE TABLE IF NOT EXISTS refunds (
    id INTEGER PRIMARY KEY, key TEXT UNIQUE, order_id INT, cents INT
);
INSERT OR IGNORE INTO orders VALUES
    (7, 'u1', 'kettle', 4900), (8, 'u2', 'desk lamp', 3200), (9, 'u1', 'mug', 900);
"""
_ORDERS = """
SELECT id, item, paid_cents,
    (SELECT coalesce(sum(cents), 0) FROM refunds WHERE order_id = orders.id) AS refunded_cents
FROM orders WHERE user = ?
"""


class ShopError(Exception):
    """The shop's rules forbid it."""


class Shop:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._transaction() as db:
            db.executescript(_SCHEMA)

    def orders(self, user: str) -> list[dict]:
        with self._transaction() as db:
            return [dict(row) for row in db.execute(_ORDERS, [user])]

    def order(self, user: str, order: int) -> dict:
        with self._transaction() as db:
            return _order(db, user, order)

    def refund(self, user: str, order: int, cents: int, *, key: str) -> int:
        """Pay back and return the refund's number. A key that was seen before pays nothing."""
        with self._transaction() as db:
            if paid := db.execute("SELECT id FROM refunds WHERE key = ?", [key]).fetchone():
                return paid["id"]
            found = _order(db, user, order)
            if not 0 < cents <= (left := found["paid_cents"] - found["refunded_cents"]):
                raise ShopError(f"only {left} cents of order {order} can be refunded")
            insert = "INSERT INTO refunds (key, order_id, cents) VALUES (?, ?, ?)"
            return db.execute(insert, [key, order, cents]).lastrowid

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        # Tools run in threads, so each use has its own connection, and locks before it reads.
        with closing(sqlite3.connect(self._path)) as db, db:
            db.row_factory = sqlite3.Row
            db.execute("BEGIN IMMEDIATE")
            yield db


def _order(db: sqlite3.Connection, user: str, order: int) -> dict:
    # Another customer's order looks just like one that does not exist.
    if found := db.execute(_ORDERS + "AND id = ?", [user, order]).fetchone():
        return dict(found)
    raise ShopError(f"this customer has no order {order}")
