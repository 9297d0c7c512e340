"""Removes runs from every table."""

from collections import defaultdict
from collections.abc import Sequence

from covey.journal import board_audit, taints
from covey.journal.boards import OF_A_RUN, BoardRows
from covey.journal.connection import Db
from covey.journal.copies import Copies
from covey.journal.listing import listed_name
from covey.journal.memories import MemoryRows
from covey.journal.owners import Owners

_BY_NUMBER = (
    *("events", "approvals", "signals", "notifications", "text_uses", "grants", "receipts"),
    *("spend", "key_changes", "readers", "feedback", "search_texts"),
)


def erase(db: Db, runs: Sequence[str], owners: Owners) -> list[str]:
    """Erase the runs that have no live owner, and return their ids."""
    erased, by_user = [], defaultdict(set)
    for run in runs:
        query = f"SELECT number, owner, user FROM runs WHERE id = ?{db.for_update}"
        found = db.execute(query, (run,)).fetchone()
        if found and not owners.alive(db, found[1]):
            for table in _BY_NUMBER:
                db.execute(f"DELETE FROM {table} WHERE run = ?", found[:1])
            query = "DELETE FROM accounts WHERE run = ? RETURNING id"
            db.executemany("DELETE FROM holds WHERE account = ?", [*db.execute(query, (run,))])
            BoardRows(db, OF_A_RUN + run).erase()
            board_audit.erase(db, OF_A_RUN + run)
            Copies(db, run).erase()  # A trial has the id of its first run.
            taints.forget_run(db, run)
            db.execute("DELETE FROM runs WHERE number = ?", found[:1])
            by_user[listed_name(db, found[2])].add(OF_A_RUN + run)
            erased.append(run)
    for user, prefixes in by_user.items():
        rows = MemoryRows(db, user)
        rows.remove(key for key in rows.keys(OF_A_RUN) if key.partition("/")[0] in prefixes)
    return erased
