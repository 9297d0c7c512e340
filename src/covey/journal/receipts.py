"""What a step did to shared state, written in the same transaction as the change itself.

A step that a crash interrupted finds its receipt when it runs again, so nothing is done twice.
"""

from collections.abc import Callable

from covey.journal import signed
from covey.journal.connection import Db
from covey.journal.errors import DAMAGE, Damaged
from covey.types.values import Json, decode, encode


def once(db: Db, run: str, number: int, id: str, work: Callable[[Db], Json]) -> Json:
    place = f"{number}/{id}"
    query = "SELECT result, signature FROM receipts WHERE run = ? AND id = ?"
    if found := db.execute(query, (number, id)).fetchall():
        try:
            return decode(signed.verified(db.keyring, "receipts", place, *found[0]))
        except DAMAGE as error:
            raise Damaged(
                f"the journal is damaged: in run {run}, the receipt {id} was changed. "
                f"Restore a backup, or erase the run with: covey purge {run} --unfinished"
            ) from error
    result = encode(work(db)).decode()
    cells = signed.seal(db.keyring, "receipts", place, result)
    db.execute("INSERT INTO receipts VALUES (?, ?, ?, ?)", (number, id, *cells))
    return decode(result)
