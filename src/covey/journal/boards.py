"""The blackboards' tables, as one transaction sees them. `covey.state` holds the rules."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Self

from covey.journal.codec import adapter
from covey.journal.connection import Db
from covey.journal.keyed import KeyedCells
from covey.types.outcome import iso
from covey.types.taint import StoredTaint
from covey.types.values import Json, decode, encode, plain

OF_A_RUN = "run:"
"""Followed by a run's id, this is the name of that run's board, and its key prefix in memory."""
OF_A_TRIAL = "trial:"
"""The prefix of the boards and the memory that are a trial's copies. See `copies.py`."""
SESSIONS = "server:sessions"
"""The server's own board. Users and agents cannot open a board with such a name."""
AUDIT = "audit:"
"""Followed by a board's name, this is the hidden board of `board_audit.py`."""


@dataclass(frozen=True, slots=True)
class Entry:
    key: str
    value: Json
    version: int
    """Rises with each write. A key never has the same version twice, even after a delete."""
    by: str | None
    """The agent that wrote it; None for a write from outside any run."""
    at: float
    expires_at: float | None = None
    priority: int = 0

    def to_json(self) -> Json:
        return asdict(self) | {"at": iso(self.at), "expires_at": iso(self.expires_at)}


@dataclass(frozen=True, slots=True)
class Head:
    floor: int = 0
    """The highest version that a removed key had. New keys start above it."""
    paused: bool = False
    throttle: float | None = None
    """None means that the throttle in the settings applies."""
    written_at: float = 0


@dataclass(frozen=True, slots=True)
class Change:
    written: list[Entry] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    taint: StoredTaint | None = None
    """The taint of the written entries."""

    @classmethod
    def from_json(cls, data: Json) -> Self:
        written = [Entry(**each) for each in data["written"]]
        return cls(written, data["removed"], _taint_from(data.get("taint")))


def _taint_from(data: Json) -> StoredTaint | None:
    stored: StoredTaint | None = data and adapter(StoredTaint).validate_python(data)
    return stored


class BoardRows:
    """Reads and writes one board's rows. Entries that have expired by `now` are left out."""

    def __init__(self, db: Db, name: str) -> None:
        self._db = db
        self._cells = KeyedCells(db.keyring, "board_entries", name, f'the blackboard "{name}"')
        self._board = db.keyring.seal_name(name)
        db.lock(f"board/{name}")
        self.now = db.clock.now()
        self.taints: list[StoredTaint] = []
        """The taints of the entries that have been read."""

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
        query = f"{_CELLS} WHERE {_LIVE} AND key IN (?3, ?4)"
        found = self._run(query, self.now, *self._cells.names(key))
        if not found:
            return None
        data = decode(self._cells.open(*found[0])[1])
        if taint := _taint_from(data.pop("taint", None)):
            self.taints.append(taint)
        return Entry(**data)

    def has(self, key: str) -> bool:
        """Unlike `get`, this works for a damaged entry."""
        query = f"SELECT 1 FROM board_entries WHERE {_LIVE} AND key IN (?3, ?4)"
        return bool(self._run(query, self.now, *self._cells.names(key)))

    def keys(self, prefix: str) -> list[str]:
        """The prefix is matched in Python and not in SQL, since keys may be encrypted."""
        names = self._run(f"SELECT key FROM board_entries WHERE {_LIVE}", self.now)
        row_of = partial(self._run, f"{_CELLS} WHERE board = ? AND key = ?")
        return self._cells.keys(names, prefix, row_of)

    def changes(self) -> Iterator[Change]:
        """The changes that give an empty board this one's entries."""
        for key in self.keys(""):
            self.taints.clear()
            if entry := self.get(key):
                yield Change([entry], taint=next(iter(self.taints), None))

    def sweep(self) -> None:
        self._run(_CREATE)
        self._remove("expires_at <= ?2", self.now)

    def apply(self, change: Change) -> None:
        """Call `sweep` first."""
        for key in change.removed:
            self._remove("key IN (?2, ?3)", *self._cells.names(key))
        for entry in change.written:
            query = "DELETE FROM board_entries WHERE board = ? AND key IN (?, ?)"
            self._run(query, *self._cells.names(entry.key))
            data = plain(entry) | {"taint": change.taint} if change.taint else entry
            name, content, signature = self._cells.seal(entry.key, encode(data).decode())
            query = "INSERT INTO board_entries VALUES (?, ?, ?, ?, ?, ?)"
            self._run(query, name, entry.version, entry.expires_at, content, signature)
        self._run("UPDATE boards SET written_at = ?2 WHERE board = ?1", self.now)

    def restore(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self.sweep()
            self.apply(change)

    def erase(self) -> None:
        for table in ("board_entries", "boards"):
            self._run(f"DELETE FROM {table} WHERE board = ?")

    def _remove(self, condition: str, *values: object) -> None:
        query = f"DELETE FROM board_entries WHERE board = ?1 AND {condition} RETURNING version"
        if versions := self._run(query, *values):
            self._run(
                "UPDATE boards SET floor = ?2 WHERE board = ?1 AND floor < ?2", *max(versions)
            )

    def _run(self, query: str, *values: object) -> list[Any]:
        return self._db.execute(query, (self._board, *values)).fetchall()


_CREATE = "INSERT INTO boards (board) VALUES (?) ON CONFLICT DO NOTHING"
_CELLS = "SELECT key, entry, signature FROM board_entries"
_LIVE = "board = ?1 AND coalesce(expires_at > ?2, TRUE)"


def key_counts(db: Db) -> dict[str, int]:
    """The number of live keys on each board that has been written to, by board name."""
    rows = db.execute(
        "SELECT boards.board, count(key) FROM boards LEFT JOIN board_entries AS entries"
        " ON entries.board = boards.board AND coalesce(expires_at > ?, TRUE)"
        " GROUP BY boards.board",
        (db.clock.now(),),
    )
    counts = ((str(db.keyring.open_name(name)), count) for name, count in rows.fetchall())
    hidden = (SESSIONS, OF_A_TRIAL, AUDIT)
    return {name: count for name, count in sorted(counts) if not name.startswith(hidden)}
