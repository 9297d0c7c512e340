"""The taints of files, and the index in which `covey trace` finds who read what."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from covey.journal.codec import adapter
from covey.journal.connection import Db
from covey.journal.keyring import Cell
from covey.types import events as ev
from covey.types.addresses import bare_address, host_of, is_web_address
from covey.types.taint import Source, StoredTaint, Taint
from covey.types.values import digest, encode

# In place of the taint that a purged run gave a file, whose sources may name its user.
_OF_A_PURGED_RUN = StoredTaint(Taint((Source("a purged run"),), is_exposed=True), "")


class Pending(NamedTuple):
    """A folder in which a step's command may be changing any file."""

    folder: str
    step: str


class Label(NamedTuple):
    name: str
    stored: StoredTaint
    is_pending: bool


def sealed(db: Db, stored: StoredTaint, place: str) -> Cell:
    return db.keyring.seal(encode(stored).decode(), place)


def opened(db: Db, cell: Cell, place: str) -> StoredTaint:
    stored: StoredTaint = adapter(StoredTaint).validate_json(db.keyring.open(cell, place))
    return stored


def add_files(db: Db, names: Iterable[str], stored: StoredTaint, step: str = "") -> None:
    """A folder's name stands for all that is in it."""
    run = stored.writer.partition("/")[0]
    db.executemany(
        "INSERT INTO file_taints VALUES (?, ?, ?, ?, ?) ON CONFLICT (id, step)"
        " DO UPDATE SET run = excluded.run, taint = excluded.taint",
        [
            (id := _id(db, name), step, run, db.keyring.seal(name, id), sealed(db, stored, id))
            for name in names
        ],
    )


def remove_file(db: Db, name: str, stored: StoredTaint) -> None:
    """Unless another step has labelled the file since `stored` was read."""
    db.lock("file taints")
    if of_files(db, [name]) == {name: stored}:
        db.execute("DELETE FROM file_taints WHERE id = ? AND step = ''", (_id(db, name),))


def add_pending(db: Db, pending: Pending, taint: Taint) -> None:
    add_files(db, [pending.folder], StoredTaint(taint, pending.step), digest(pending.step))


def remove_pending(db: Db, pending: Pending) -> None:
    query = "DELETE FROM file_taints WHERE id = ? AND step = ?"
    db.execute(query, (_id(db, pending.folder), digest(pending.step)))


def of_files(db: Db, names: Sequence[str]) -> dict[str, StoredTaint]:
    return {each.name: each.stored for each in labels_of(db, names)}


def labels_of(db: Db, names: Sequence[str]) -> list[Label]:
    if not db.execute("SELECT 1 FROM file_taints LIMIT 1").fetchall():
        return []
    by_id = {_id(db, name): name for name in names}
    rows = db.execute(
        f"SELECT id, taint, step FROM file_taints WHERE id {db.among}", (json.dumps([*by_id]),)
    )
    return [Label(by_id[id], _of_file(db, id, cell), bool(s)) for id, cell, s in rows.fetchall()]


def of_all_files(db: Db) -> list[tuple[str, StoredTaint]]:
    rows = db.execute("SELECT id, name, taint FROM file_taints").fetchall()
    return [(db.keyring.open(name, id), _of_file(db, id, cell)) for id, name, cell in rows]


def _of_file(db: Db, id: str, cell: Cell | None) -> StoredTaint:
    return _OF_A_PURGED_RUN if cell is None else opened(db, cell, id)


def forget_run(db: Db, run: str) -> None:
    """Its files keep a taint, since they still have the text."""
    db.execute("DELETE FROM file_taints WHERE run = ? AND step != ''", (run,))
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
    return [bare_address(subject), host_of(subject)] if is_web_address(subject) else [subject]


def run_name(run: str) -> str:
    """The name under which the index has the readers of what this run stored."""
    return f"run {run}"


def index(db: Db, number: int, events: Iterable[ev.Event]) -> None:
    names = set[str]()
    for event in events:
        if isinstance(event, ev.Tainted):
            names.update(names_of(event), (run_name(e.partition("/")[0]) for e in event.writers))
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
