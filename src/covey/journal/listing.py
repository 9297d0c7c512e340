"""Lists runs, and filters them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from covey.journal import search_texts
from covey.journal.codec import adapter
from covey.journal.connection import Db
from covey.journal.errors import DAMAGE
from covey.journal.keyring import Cell, EncryptingKeyring
from covey.journal.owners import Owners
from covey.types.errors import NotFound
from covey.types.outcome import Status, iso
from covey.types.secrets import Secrets
from covey.types.usage import NOTHING, Usage
from covey.types.values import Json, as_text, clip, decode

TITLE_LENGTH = 200
FIRST_PAGE_ROWS, MAX_PAGE_ROWS = 128, 32_768
MAX_COUNTED = 1000
"""How far past its offset a page counts the runs, if each run must be read to be counted."""
_SEARCHED = (
    "id || agent || coalesce(user, '') || coalesce(session, '') || labels || title"
    f" || coalesce({search_texts.OF_THIS_RUN}, '')"
)
_HAS_ENCRYPTED_LABELS = "labels NOT LIKE '{%'"
# Which of these a run has depends on whether its owner is alive.
_LIVE_STATUSES: set[Status] = {"running", "interrupted"}
# Words that JSON does not escape, and that LIKE can match case-insensitively.
_PLAIN = re.compile(r"[\w.:@-]{1,100}", re.ASCII)


@dataclass(frozen=True, slots=True)
class RunInfo:
    """Times are seconds since the epoch."""

    run: str
    agent: str
    status: Status
    user: str | None
    session: str | None
    labels: Mapping[str, str]
    usage: Usage
    started_at: float
    updated_at: float
    parent: str | None = None
    """The batch, the evaluation or the fan-out that started it."""
    title: str = ""

    def to_json(self) -> Json:
        return {
            "run": self.run,
            "agent": self.agent,
            "status": self.status,
            "user": self.user,
            "session": self.session,
            "labels": dict(self.labels),
            "usage": self.usage.to_json(),
            "started_at": iso(self.started_at),
            "updated_at": iso(self.updated_at),
        }


@dataclass(frozen=True, slots=True)
class Selection:
    """A filter. Every field that is set must match. Times refer to a run's latest event."""

    ids: Sequence[str] | None = None
    statuses: Sequence[Status] = ()
    agent: str | None = None
    user: str | None = None
    session: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    updated_before: float | None = None
    updated_after: float | None = None
    limit: int | None = None
    parent: str | None = None
    before: str | None = None
    """Only runs that were started before this run."""
    search: str | None = None
    """Words that must all occur in the run's id, names, labels or task, ignoring case."""
    by_update: bool = False
    """Sort by the latest event instead of the start."""
    cursor: tuple[float, str] | None = None
    """With `by_update`, only runs that sort after this `updated_at` and id."""
    forked_from: str | None = None


@dataclass(frozen=True, slots=True)
class RunPage:
    runs: list[RunInfo]
    offset: int
    counted: int
    """How many runs match. If `is_partial`, counting stopped here, and more runs may match."""
    is_partial: bool = False

    @classmethod
    def of(cls, found: list[RunInfo], offset: int, limit: int, *, is_partial: bool) -> "RunPage":
        offset = existing_offset(offset, limit, len(found))
        return cls(found[offset : offset + limit], offset, len(found), is_partial)


def existing_offset(offset: int, limit: int, total: int) -> int:
    """`offset`, or the last page's offset if the list has become too short for `offset`."""
    return offset if offset < total else max(total - 1, 0) // limit * limit


def row_of(db: Db, run: str, columns: str, *, lock: bool = False) -> tuple[Any, ...]:
    query = f"SELECT {columns} FROM runs WHERE id = ?{db.for_update * lock}"
    if (found := db.execute(query, (run,)).fetchone()) is None:
        raise unknown_run(run)
    return tuple(found)


def rows_of(db: Db, runs: Sequence[str], columns: str, *, lock: bool = False) -> dict[str, Any]:
    """Like `row_of`, by id, and without the runs that do not exist."""
    query = f"SELECT id, {columns} FROM runs WHERE id {db.among}"
    if lock and db.for_update:  # In a fixed order, which rules out a deadlock between two such.
        query += f" ORDER BY id{db.for_update}"
    return {run: row for run, *row in db.execute(query, (json.dumps(runs),)).fetchall()}


def unknown_run(run: str) -> NotFound:
    return NotFound(f'unknown run "{run}". List them with: covey runs')


def listed_name(db: Db, cell: Cell | None) -> str | None:
    """Tolerates damage, since a run whose name cannot be read must still be listed and purged."""
    try:
        return db.keyring.open_name(cell)
    except DAMAGE:
        return "[unreadable]"


def title_of(task: Json, secrets: Secrets) -> str:
    given = task.get("input")
    text = task.get("prompt") or ("" if given is None else as_text(given))
    return clip(secrets.redact(text), TITLE_LENGTH)  # Masked first: half a secret would not match.


def select(db: Db, selection: Selection, owners: Owners) -> list[RunInfo]:
    """Newest first. Runs are selected by their unmasked values, and returned masked."""
    keyring, words = db.keyring, (selection.search or "").casefold().split()
    found: list[RunInfo] = []
    for *row, number, task in _candidates(db, selection, words):
        run, *names, status, labels, title, usage, created, updated, parent, owner, queued = row
        if len(found) == selection.limit:
            break
        if queued is not None and status != "waiting":
            status = "running"
        elif status == "running" and not owners.alive(db, owner):
            status = _status_after_owner(db, run, owner)
        try:
            labels, title = dict(decode(keyring.open(labels, run))), keyring.open(title, run)
            task = task and keyring.secrets.redact(keyring.open(task, str(number)))
        except DAMAGE:  # The run must still be listed, to be shown or purged.
            labels, title, task = {}, "", ""
        labelled = selection.labels.items() <= labels.items()
        if not labelled or (selection.statuses and status not in selection.statuses):
            continue
        agent, user, session = (listed_name(db, name) for name in names)
        labels, title, user, session = keyring.secrets.mask([labels, title, user, session])
        pairs = (f"{key}={value}" for key, value in labels.items())
        texts = filter(None, (run, agent, user, session, title, task, *pairs))
        if words and not _has_all(" ".join(texts).casefold(), words):
            continue
        spent = adapter(Usage).validate_json(usage) if usage else NOTHING
        facts = (status, user, session, labels, spent, created, updated, parent, title)
        found.append(RunInfo(run, agent or "", *facts))
    return found


def select_page(db: Db, selection: Selection, owners: Owners, offset: int, limit: int) -> RunPage:
    """An offset past the end gives the last page."""
    if selection.search or selection.labels or _LIVE_STATUSES.intersection(selection.statuses):
        found = select(db, replace(selection, limit=offset + MAX_COUNTED), owners)
        return RunPage.of(found, offset, limit, is_partial=len(found) == offset + MAX_COUNTED)
    where, values = _conditions(db, selection, ())
    (total,) = db.execute(f"SELECT count(*) FROM runs WHERE {where}", values).fetchone()
    if offset := existing_offset(offset, limit, total):
        query = f"SELECT id FROM runs WHERE {where} ORDER BY number DESC LIMIT 1 OFFSET ?"
        previous = db.execute(query, [*values, offset - 1]).fetchone()
        selection = replace(selection, before=previous and previous[0])
    return RunPage(select(db, replace(selection, limit=limit), owners), offset, total)


def _status_after_owner(db: Db, run: str, owner: str | None) -> Status:
    """The owner may have ended the run in the ordinary way, just after its row was read."""
    query = "SELECT status, owner FROM runs WHERE id = ?"
    now = db.execute(query, (run,)).fetchone()
    status: Status = "interrupted" if now is None or tuple(now) == ("running", owner) else now[0]
    return status


def _conditions(db: Db, selection: Selection, words: Sequence[str]) -> tuple[str, list[Any]]:
    """The part of the selection that SQL can test, and the values of its parameters."""
    stored = {*selection.statuses}
    if stored & _LIVE_STATUSES:
        stored |= _LIVE_STATUSES
    ids, keyring = selection.ids, db.keyring
    conditions: list[tuple[str, Any]] = [
        (f"id {db.among}", None if ids is None else json.dumps([*ids])),
        (f"status {db.among}", json.dumps([*stored]) if stored else None),
        ("agent = ?", keyring.seal_name(selection.agent)),
        ("user = ?", keyring.seal_name(selection.user)),
        ("session = ?", keyring.seal_name(selection.session)),
        ("parent = ?", selection.parent),
        ("forked_from = ?", selection.forked_from),
        ("updated < ?", selection.updated_before),
        ("updated >= ?", selection.updated_after),
        ("number < (SELECT number FROM runs WHERE id = ?)", selection.before),
    ]
    # Only an optimization: `select` checks the words and the labels itself.
    if not isinstance(keyring, EncryptingKeyring):
        parts = (part for word in words for part in word.split("="))  # A word may be a label.
        plain = filter(_PLAIN.fullmatch, (*parts, *map(str, selection.labels.values())))
        matches = f"({_SEARCHED} {db.like} ? OR {_HAS_ENCRYPTED_LABELS})"
        conditions += [(matches, f"%{word}%") for word in islice(plain, 9)]
    clauses = [clause for clause, value in conditions if value is not None]
    return " AND ".join(clauses) or "TRUE", [value for _, value in conditions if value is not None]


def _candidates(db: Db, selection: Selection, words: Sequence[str]) -> Iterator[Sequence[Any]]:
    """The rows that SQL cannot rule out, fetched a page at a time."""
    where, values = _conditions(db, selection, words)
    task = search_texts.OF_THIS_RUN if words else "NULL"
    keys = ["updated", "id"] if selection.by_update else ["number"]
    below: Sequence[Any] = (selection.cursor or (2.0**62, "")) if selection.by_update else [2**62]
    key, size = ", ".join(keys), FIRST_PAGE_ROWS
    where += f" AND ({key}) < ({', '.join('?' * len(keys))})"
    while True:
        rows = db.execute(
            f"SELECT {key}, id, agent, user, session, status, labels, title, usage, created,"
            f" updated, parent, owner, queued, number, {task} FROM runs WHERE {where}"
            f" ORDER BY {' DESC, '.join(keys)} DESC LIMIT {size}",
            [*values, *below],
        ).fetchall()
        yield from (row[len(keys) :] for row in rows)
        if len(rows) < size:
            return
        size, below = min(size * 8, MAX_PAGE_ROWS), rows[-1][: len(keys)]


def _has_all(text: str, words: Sequence[str]) -> bool:
    return all(word in text for word in words)
