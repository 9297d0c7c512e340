"""Memory's tables. `covey.state` holds the rules.

Each put makes an entry with a new, higher number, so a number always stands for the same value.
Vectors and indexes refer to entries by number, so they can never describe the wrong value.
"""

import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from covey.journal import taints
from covey.journal.connection import Db
from covey.journal.keyed import KeyedCells
from covey.journal.keyring import Cell
from covey.types.taint import StoredTaint
from covey.types.values import Json, decode, encode

REMOVALS_KEPT = 10_000
# A SQLite journal has one thread, so no read may occupy it for long.
PAGE_ENTRIES, PAGE_BYTES = 1000, 4_000_000
_CELLS = "SELECT key, value, signature, taint FROM memories WHERE user = ?"


class Position(NamedTuple):
    """The numbers of the last entry and the last removal that an index has seen."""

    entry: int = 0
    removal: int = 0


@dataclass(slots=True)
class MemoryChanges:
    """One page of what has changed since a position."""

    since: Position
    until: Position
    from_start: bool
    """Whether this page starts from the first entry, so that the index must be cleared first."""
    removed: list[int]
    values: dict[int, str] = field(default_factory=dict)
    """By number, as JSON: the new entries that have no vectors yet."""
    vectors: dict[int, str] = field(default_factory=dict)
    more: bool = False


class MemoryRows:
    """Reads and writes the memory rows of one user."""

    def __init__(self, db: Db, user: str | None) -> None:
        self._db = db
        self.taints: list[StoredTaint] = []
        """The taints of the entries and keys that have been read."""
        self._keyring = db.keyring
        self._name = json.dumps(user)  # Quoted, so that no name can be mistaken for None.
        self._user = db.keyring.seal_name(self._name)
        owner = "the memory of runs without a user" if user is None else f"the memory of {user}"
        self._cells = KeyedCells(db.keyring, "memories", self._name, owner)
        db.lock("memory")  # So that numbers are committed in their order.

    def is_empty(self) -> bool:
        return not self._run("SELECT 1 FROM memories WHERE user = ? LIMIT 1")

    def get(self, key: str) -> Json:
        """The key and its value, or None."""
        found = self._run(f"{_CELLS} AND key IN (?, ?)", *self._cells.names(key))
        return self._entry(*found[0]) if found else None

    def numbered(self, numbers: Iterable[int]) -> dict[int, Json]:
        """Like `get`, but by entry number. Entries that were removed are left out."""
        query = f"{_CELLS} AND number = ?"
        return {n: self._entry(*row) for n in numbers for row in self._run(query, n)}

    def keys(self, prefix: str) -> list[str]:
        """The prefix is matched in Python and not in SQL, since keys may be encrypted."""
        names = self._run("SELECT key FROM memories WHERE user = ?")
        query = "SELECT key, value, signature FROM memories WHERE user = ? AND key = ?"
        return self._cells.keys(names, prefix, partial(self._run, query))

    def tainted(self) -> dict[str, StoredTaint]:
        """The taint of each entry that has one, by key."""
        rows = self._run(f"{_CELLS} AND taint IS NOT NULL")
        return {self._cells.open(*row[:3])[0]: self._taint(row[0], row[3]) for row in rows}

    def put(self, key: str, value: Json, taint: StoredTaint | None = None) -> None:
        self.remove([key])
        name, *cells = self._cells.seal(key, encode(value).decode())
        query = "INSERT INTO memories (user, key, value, signature, taint) VALUES (?, ?, ?, ?, ?)"
        self._run(query, name, *cells, taint and taints.sealed(self._db, taint, self._place(name)))

    def remove(self, keys: Iterable[str]) -> int:
        query = "DELETE FROM memories WHERE user = ? AND key IN (?, ?) RETURNING number"
        return self._removed(
            [row for key in keys for row in self._run(query, *self._cells.names(key))]
        )

    def erase(self) -> int:
        """Remove every entry, even one whose key cannot be read."""
        return self._removed(self._run("DELETE FROM memories WHERE user = ? RETURNING number"))

    def _removed(self, gone: list[Any]) -> int:
        if gone:
            self._db.executemany("DELETE FROM memory_vectors WHERE entry = ?", gone)
            removals = [(n, entry) for n, (entry,) in enumerate(gone, self._last_removal() + 1)]
            self._db.executemany("INSERT INTO memory_removals VALUES (?, ?)", removals)
            forgotten = self._last_removal() - REMOVALS_KEPT
            self._db.execute("DELETE FROM memory_removals WHERE number <= ?", (forgotten,))
        return len(gone)

    def keep_vectors(self, embedder: str, vectors: Mapping[int, str]) -> None:
        """Store vectors, except for entries that were removed while they were being embedded."""
        name = self._keyring.seal_name(embedder)
        for number, packed in vectors.items():
            self._run(
                "INSERT INTO memory_vectors SELECT number, ?3, ?4 FROM memories"
                " WHERE user = ?1 AND number = ?2 ON CONFLICT DO NOTHING",
                *(number, name, self._keyring.seal(packed, f"{number}/{embedder}")),
            )

    def changes_since(self, since: Position, embedder: str | None) -> MemoryChanges:
        # Removals first: an entry that is removed during this read then shows in the next page.
        changes = self._removals(since)
        rows = self._db.execute(
            "SELECT number, key, vectors, CASE WHEN vectors IS NULL THEN value END, signature"
            " FROM memories LEFT JOIN memory_vectors ON entry = number AND embedder = ?"
            f" WHERE user = ? AND number > ? ORDER BY number LIMIT {PAGE_ENTRIES}",
            (self._keyring.seal_name(embedder), self._user, changes.until.entry),
        )
        last, size = changes.until.entry, 0
        with contextlib.closing(rows):
            for count, (last, key, vectors, value, signature) in enumerate(rows, 1):
                if vectors is None:
                    _, changes.values[last] = self._cells.open(key, value, signature)
                else:
                    changes.vectors[last] = self._keyring.open(vectors, f"{last}/{embedder}")
                size += len(value if vectors is None else vectors)
                if count == PAGE_ENTRIES or size > PAGE_BYTES:
                    changes.more = True
                    break
        changes.until = changes.until._replace(entry=last)
        return changes

    def _removals(self, since: Position) -> MemoryChanges:
        """The removals of all users. Rows hold only numbers, so an erased user leaves no name."""
        query = "SELECT number, entry FROM memory_removals WHERE number > ? ORDER BY number"
        found = self._db.execute(query, (since.removal,)).fetchall() if since.entry else []
        if not since.entry or (found and found[0][0] != since.removal + 1):
            return MemoryChanges(since, Position(0, self._last_removal()), True, [])
        until = Position(since.entry, since.removal + len(found))
        return MemoryChanges(since, until, False, [entry for _, entry in found])

    def _last_removal(self) -> int:
        query = "SELECT coalesce(max(number), 0) FROM memory_removals"
        return int(self._db.execute(query).fetchall()[0][0])

    def _entry(self, name: Cell, cell: Cell, signature: bytes | None, taint: Cell | None) -> Json:
        key, text = self._cells.open(name, cell, signature)
        if taint is not None:
            self.taints.append(self._taint(name, taint))
        return {"key": key, "value": decode(text)}

    def _taint(self, name: Cell, cell: Cell) -> StoredTaint:
        return taints.opened(self._db, cell, self._place(name))

    def _place(self, name: Cell | None) -> str:
        return f"{self._name}/{self._keyring.open_name(name)}"

    def _run(self, query: str, *values: object) -> list[Any]:
        return self._db.execute(query, (self._user, *values)).fetchall()


def users_with_taints(db: Db) -> list[str | None]:
    names = db.execute("SELECT DISTINCT user FROM memories WHERE taint IS NOT NULL").fetchall()
    return [json.loads(str(db.keyring.open_name(name))) for (name,) in names]
