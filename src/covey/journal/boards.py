"""The blackboards' tables, as one transaction sees them. `covey.state` holds the rules."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from covey.core.blackboard import Entry
from covey.core.values import Json, decode, encode
from covey.journal.database import Db
from covey.journal.vault import Cell

SESSIONS = "server:sessions"
"""The server's own board. Users and agents cannot open a board with such a name."""


@dataclass(frozen=True, slots=True)
class Head:
    floor: int = 0
    """The highest version that a removed key had. New keys start above it."""
    paused: bool = False
    throttle: float | None = None
    """None leaves it to the settings."""
    written_at: float = 0


@dataclass(frozen=True, slots=True)
class Change:
    written: list[Entry] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, data: Json) -> Self:
        return cls([Entry(**each) for each in data["written"]], data["removed"])


class BoardRows:
    """Entries that have expired by `now` do not show."""

    def __init__(self, db: Db, name: str) -> None:
        self._db = db
        self._name = name
        self._board = db.vault.seal_name(name)
        db.lock(f"board/{name}")
        self.now = time.time()

    def head(self) -> Head:
        found = self._run("SELECT floor, paused, throttle, written_at FROM boards WHERE board = ?")
        return next((Head(row[0], bool(row[1]), *row[2:]) for row in found), Head())

    def control(self, changes: Mapping[str, Any]) -> None:
        self._run(_CREATE)
        self._run(
            "UPDATE boards SET paused = coalesce(?2, paused), throttle = coalesce(?3, throttle)"
            " WHERE board = ?1",
            changes.get("paused"),
            changes.get("throttle"),
        )

    def get(self, key: str) -> Entry | None:
        query = f"SELECT key, entry FROM board_entries WHERE {_LIVE} AND key = ?3"
        found = self._run(query, self.now, self._db.vault.seal_name(key))
        return self._entry(key, found[0][1]) if found else None

    def keys(self, prefix: str) -> list[str]:
        """Matched here and not in the query, since they may be encrypted."""
        found = self._run(f"SELECT key FROM board_entries WHERE {_LIVE}", self.now)
        keys = (str(self._db.vault.open_name(key)) for (key,) in found)
        return sorted(key for key in keys if key.startswith(prefix))

    def sweep(self) -> None:
        self._run(_CREATE)
        self._remove("expires_at <= ?2", self.now)

    def apply(self, change: Change) -> None:
        """Call `sweep` first."""
        vault = self._db.vault
        for key in change.removed:
            self._remove("key = ?2", vault.seal_name(key))
        for entry in change.written:
            content = vault.seal(encode(entry).decode(), f"{self._name}/{entry.key}")
            cells = (vault.seal_name(entry.key), entry.version, entry.expires_at, content)
            self._run(
                "INSERT INTO board_entries VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (board, key)"
                " DO UPDATE SET version = ?3, expires_at = ?4, entry = ?5",
                *cells,
            )
        self._run("UPDATE boards SET written_at = ?2 WHERE board = ?1", self.now)

    def restore(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self.sweep()
            self.apply(change)

    def erase(self) -> None:
        for table in ("board_entries", "boards"):
            self._run(f"DELETE FROM {table} WHERE board = ?")

    def _remove(self, condition: str, value: object) -> None:
        query = f"DELETE FROM board_entries WHERE board = ?1 AND {condition} RETURNING version"
        if versions := self._run(query, value):
            self._run(
                "UPDATE boards SET floor = ?2 WHERE board = ?1 AND floor < ?2", *max(versions)
            )

    def _entry(self, key: str, cell: Cell) -> Entry:
        return Entry(**decode(self._db.vault.open(cell, f"{self._name}/{key}")))

    def _run(self, query: str, *values: object) -> list[Any]:
        return self._db.execute(query, (self._board, *values)).fetchall()


_CREATE = "INSERT INTO boards (board) VALUES (?) ON CONFLICT DO NOTHING"
_LIVE = "board = ?1 AND coalesce(expires_at > ?2, TRUE)"


def key_counts(db: Db) -> dict[str, int]:
    """Every board that has been written to, by name."""
    rows = db.execute(
        "SELECT boards.board, count(key) FROM boards LEFT JOIN board_entries AS entries"
        " ON entries.board = boards.board AND coalesce(expires_at > ?, TRUE)"
        " GROUP BY boards.board",
        (time.time(),),
    )
    counts = ((str(db.vault.open_name(name)), count) for name, count in rows.fetchall())
    return {name: count for name, count in sorted(counts) if name != SESSIONS}
