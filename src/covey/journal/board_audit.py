"""Who changed a blackboard from outside any run. A run's own audit trail has a run's changes.

The records are the entries of a hidden board, and so are signed and encrypted like any entry.
"""

from covey.journal.boards import AUDIT, BoardRows, Change, Entry
from covey.journal.connection import Db
from covey.types.outcome import iso
from covey.types.values import Json

KEPT_SECONDS = 90 * 86_400
_COUNTER, _RECORD = "count", "record-"


def add(db: Db, board: str, by: str, change: Json) -> None:
    """Call this in the transaction that makes the change."""
    rows = BoardRows(db, AUDIT + board)
    number = counter.version + 1 if (counter := rows.get(_COUNTER)) else 1
    record = Entry(f"{_RECORD}{number:012}", change, 1, by, rows.now, rows.now + KEPT_SECONDS)
    rows.restore([Change([record, Entry(_COUNTER, None, number, None, rows.now)])])


def page(db: Db, board: str, offset: int, limit: int) -> Json:
    """Newest first."""
    rows = BoardRows(db, AUDIT + board)
    keys = sorted(rows.keys(_RECORD), reverse=True)
    records = filter(None, map(rows.get, keys[offset : offset + limit]))
    entries = [{"at": iso(each.at), "by": each.by, "change": each.value} for each in records]
    return {"entries": entries, "total": len(keys)}


def erase(db: Db, board: str) -> None:
    BoardRows(db, AUDIT + board).erase()
