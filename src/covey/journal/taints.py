"""The taints of files, and the index in which `covey trace` finds who read what."""

import json
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from covey.execution.undo import FILES
from covey.journal.codec import adapter
from covey.journal.connection import Db
from covey.journal.errors import DAMAGE
from covey.journal.keyring import Cell
from covey.types import events as ev
from covey.types.addresses import host_of, is_web_address, page_of
from covey.types.taint import Source, StoredTaint, Taint
from covey.types.values import digest, encode

# In place of the taint that a purged run gave a file, whose sources may name its user.
_OF_A_PURGED_RUN = StoredTaint(Taint((Source("a purged run"),), is_exposed=True), "")
# A cell with a secret is encrypted, and cannot be read once the key is lost.
_UNREADABLE = StoredTaint(Taint((Source("a record that cannot be read"),), is_exposed=True), "")


def sealed(db: Db, stored: StoredTaint, place: str) -> Cell:
    return db.keyring.seal(encode(stored).decode(), place)


def opened(db: Db, cell: Cell, place: str) -> StoredTaint:
    stored: StoredTaint = adapter(StoredTaint).validate_json(db.keyring.open(cell, place))
    return stored


def add_files(
    db: Db, names: Iterable[str], stored: StoredTaint, *, is_pending: bool = False
) -> None:
    """A folder's name stands for all that is in it."""
    run = stored.writer.partition("/")[0]
    writer = digest(stored.writer if is_pending else run)
    db.executemany(
        "INSERT INTO file_taints VALUES (?, ?, ?, ?, ?, ?)"
        " ON CONFLICT (id, writer) DO UPDATE SET run = excluded.run, taint = excluded.taint",
        [
            (
                id := _id(db, name),
                writer,
                run,
                int(is_pending),
                db.keyring.seal(name, id),
                sealed(db, stored, id),
            )
            for name in names
        ],
    )


def remove_from_file(db: Db, name: str, old: Collection[StoredTaint]) -> None:
    """The taints that the file has gained since `old` was read stay."""
    for key, row in _rows(db, [name], db.for_update):
        if not row.is_pending and row.stored in old:
            db.execute("DELETE FROM file_taints WHERE id = ? AND writer = ?", key)


def remove_pending(db: Db, stored: StoredTaint) -> None:
    query = "DELETE FROM file_taints WHERE run = ? AND writer = ?"
    db.execute(query, (stored.writer.partition("/")[0], digest(stored.writer)))


class FileTaint(NamedTuple):
    name: str
    stored: StoredTaint
    is_pending: bool


def of_files(db: Db, names: Sequence[str]) -> list[StoredTaint]:
    return [each.stored for each in rows_of_files(db, names)]


def rows_of_files(db: Db, names: Sequence[str]) -> list[FileTaint]:
    return [row for _, row in _rows(db, names)]


def _rows(
    db: Db, names: Sequence[str], lock: str = ""
) -> Iterator[tuple[Sequence[str], FileTaint]]:
    """Each with its primary key."""
    if not db.execute("SELECT 1 FROM file_taints LIMIT 1").fetchall():
        return
    by_id = {_id(db, name): name for name in names}
    condition, values = f"id {db.among}", [json.dumps([*by_id])]
    if db.keyring.key_file:  # The file may have been lost, and another key gives other ids.
        condition += f" OR name COLLATE NOCASE {db.among} OR typeof(name) = 'blob'"
        values.append(json.dumps([*names]))
    query = f"SELECT id, writer, name, taint, is_pending FROM file_taints WHERE {condition}"
    rows = db.execute(f"{query} ORDER BY id, writer{lock}", values).fetchall()
    for id, writer, name, cell, is_pending in rows:
        if found := by_id.get(id) or by_id.get(_id(db, _name(db, id, name))):
            yield (id, writer), FileTaint(found, _of_file(db, id, cell), bool(is_pending))


def of_all_files(db: Db) -> list[tuple[str, StoredTaint]]:
    rows = db.execute("SELECT id, name, taint FROM file_taints").fetchall()
    return [(_name(db, id, name), _of_file(db, id, cell)) for id, name, cell in rows]


def _name(db: Db, id: str, cell: Cell) -> str:
    """An unreadable name could be any file's, so the root folder takes its place."""
    with suppress(*DAMAGE):
        return db.keyring.open(cell, id)
    return "/"


def _of_file(db: Db, id: str, cell: Cell | None) -> StoredTaint:
    with suppress(*DAMAGE):
        return _OF_A_PURGED_RUN if cell is None else opened(db, cell, id)
    return _UNREADABLE


def forget_run(db: Db, run: str) -> None:
    """Its files keep a taint, since they still have the text."""
    db.execute("DELETE FROM file_taints WHERE run = ? AND is_pending = 1", (run,))
    db.execute("UPDATE file_taints SET run = NULL, taint = NULL WHERE run = ?", (run,))


def _id(db: Db, name: str) -> str:
    """Signed, so that it hides the name. Some file systems ignore case and Unicode form."""
    folded = unicodedata.normalize("NFC", name).casefold()
    return db.keyring.sign(f"taint {folded}".encode(errors="replace"))[:12].hex()


def names_of(event: ev.Tainted) -> Iterator[str]:
    """What a person can give `covey trace` to find this event."""
    yield from names_of_subject(event.subject)
    for source in event.taint.sources:
        yield from (source.name, source.step, *names_of_subject(source.subject))


def names_of_subject(subject: str) -> list[str]:
    return [page_of(subject), host_of(subject)] if is_web_address(subject) else [subject]


def run_name(run: str) -> str:
    """The name under which the index has the readers of what this run stored."""
    return f"run {run}"


def index(db: Db, number: int, events: Iterable[ev.Event]) -> None:
    names = set[str]()
    for event in events:
        if isinstance(event, ev.Tainted):
            names.update(names_of(event), (run_name(e.partition("/")[0]) for e in event.writers))
        elif isinstance(event, ev.Noted) and event.name.startswith(FILES):
            names.update(event.data.get("reverses", ()))  # See `snapshots/restoring.py`.
    if names:
        query = "INSERT INTO readers VALUES (?, ?) ON CONFLICT DO NOTHING"
        db.executemany(query, [(number, _id(db, name)) for name in names if name])


def readers(db: Db, names: Iterable[str]) -> list[str]:
    """The runs that have one of these names in the index, oldest first."""
    if not db.keyring.has_key:
        return []
    query = f"SELECT id FROM runs WHERE number IN (SELECT run FROM readers WHERE name {db.among})"
    ids = json.dumps([_id(db, name) for name in names])
    return [run for (run,) in db.execute(f"{query} ORDER BY number", (ids,)).fetchall()]
