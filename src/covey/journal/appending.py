"""Writes a run's events, together with what they change in the other tables."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from covey.journal import (
    entries,
    inbox,
    notifications,
    search_texts,
    signals,
    signed,
    spend,
    taints,
)
from covey.journal.codec import Row
from covey.journal.connection import Db
from covey.journal.entries import NO_HEAD
from covey.journal.leases import Lease, next_ticket
from covey.journal.listing import title_of
from covey.journal.spend import Spend
from covey.types import events as ev
from covey.types.errors import JournalError, NotFound
from covey.types.outcome import FINAL, Status
from covey.types.usage import Usage
from covey.types.values import Json, as_text

# The owner's token is a fencing token. `seq` keeps a write from following one that was lost.
_FENCE = "WHERE number = ? AND owner = ? AND seq = ?"


@dataclass(slots=True)
class EventBatch:
    """Consecutive events of one run, and what they change in the indexes."""

    rows: list[Row] = field(default_factory=list)
    events: list[ev.Event] = field(default_factory=list)
    usage: Usage | None = None
    held: Usage | None = None
    spend: Spend = field(default_factory=dict)
    spent: Sequence[tuple[str, ev.Spent]] = ()
    """The model attempts among `events`, each with its agent."""
    user: str | None = None
    screened_task: Json = None
    """The task as the hooks let it through, which replaces the given task in lists and searches."""
    wake_parent: str | None = None
    """A parent run to wake, since it may be suspended while it waits for this run."""
    children_to_cancel: Sequence[str] = ()
    """Child runs to cancel."""
    next_run: "EventBatch | None" = None
    """The first events of a run to create together with this run's ending."""
    notifications: Sequence[tuple[int, str]] = ()
    """The `seq` of each event that a target is to be told of, and that target."""

    @property
    def reaches_others(self) -> bool:
        return bool(self.wake_parent or self.children_to_cancel or self.next_run)


def create(
    db: Db,
    batch: EventBatch,
    owner: str | None,
    *,
    served: bool,
    queued: float | None = None,
    yes: bool = False,
) -> Lease | None:
    """None if the id is taken. `queued` and `yes` are as in `Outbox.hand_over`."""
    started, last = batch.events[0], batch.rows[-1]
    assert isinstance(started, ev.RunStarted)
    names = [*map(db.keyring.seal_name, (started.agent, started.user, started.session))]
    title, links = title_of(started.task, db.keyring.secrets), (started.parent, started.forked_from)
    sealed = [db.keyring.seal(text, started.run) for text in (as_text(started.labels), title)]
    signatures = entries.sign(db, started.run, NO_HEAD, batch.rows)
    claim = (owner, next_ticket(db, names[-1]), served)
    queue = (queued, yes and signed.yes_token(db.keyring, started.run))
    latest = (last.at, last.seq, signatures[-1])
    added = db.execute(
        "INSERT INTO runs (id, agent, user, session, parent, forked_from, labels, title, created,"
        " owner, ticket, served, queued, yes, updated, seq, head, status)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'running')"
        " ON CONFLICT DO NOTHING RETURNING number",
        (started.run, *names, *links, *sealed, started.at, *claim, *queue, *latest),
    ).fetchall()
    if not added:
        return None
    lease = Lease(started.run, added[0][0], owner or "")
    text = search_texts.text_of(started.task, db.keyring.secrets, is_child=bool(started.parent))
    search_texts.add(db, lease.number, text, title)
    _write(db, lease, batch, signatures)
    return lease


def lock(db: Db, lease: Lease, seq: int) -> bytes:
    """Lock the run's row, and return its head. Raises unless the lease holds and `seq` is last."""
    query = f"SELECT head FROM runs {_FENCE}{db.for_update}"
    if not (found := db.execute(query, (lease.number, lease.token, seq)).fetchall()):
        raise _lost(lease)
    return bytes(found[0][0])


def _lost(lease: Lease) -> JournalError:
    return JournalError(f"run {lease.run} has a new owner or was erased; this process stops")


def append(db: Db, lease: Lease, batch: EventBatch, ends: Status | None = None) -> None:
    if not _append_if(db, lease, batch, ends, "TRUE"):
        raise _lost(lease)


def _append_if(db: Db, lease: Lease, batch: EventBatch, ends: Status | None, where: str) -> bool:
    """Writes nothing unless the lease holds, and the run's row meets the SQL condition."""
    before, last = batch.rows[0].seq - 1, batch.rows[-1]
    signed = lease.last_written or lease.head_at_claim
    head = signed[1] if signed and signed[0] == before else lock(db, lease, before)
    signatures = entries.sign(db, lease.run, head, batch.rows)
    changes: dict[str, object] = {"seq": last.seq, "updated": last.at, "head": signatures[-1]}
    if batch.usage:
        changes |= {"usage": as_text(batch.usage), "held": as_text(batch.held)}
    if (task := batch.screened_task) is not None:
        changes["title"] = db.keyring.seal(title_of(task, db.keyring.secrets), lease.run)
    # Set only the columns that change, since setting a column rewrites a page of its index.
    if isinstance(batch.events[0], ev.RunResumed):  # This execution will check the child runs.
        changes |= {"status": "running", "nudged": False, "served": lease.served}
    elif lease.last_written is None:  # A failed run is cancelled without a `RunResumed`.
        changes["status"] = "running"
    if ends:
        changes |= {"status": ends, "owner": None}
        changes |= {"cancel": None} if ends in FINAL else {}
        changes |= {} if ends == "interrupted" else {"queued": None, "yes": False}
    query = f"UPDATE runs SET {' = ?, '.join(changes)} = ? {_FENCE} AND {where}"
    if not db.execute(query, (*changes.values(), lease.number, lease.token, before)).rowcount:
        return False
    if task is not None:
        text = search_texts.text_of(task, db.keyring.secrets, is_child=False)
        search_texts.replace(db, lease.number, text, title_of(task, db.keyring.secrets))
    _write(db, lease, batch, signatures)
    return True


def _write(db: Db, lease: Lease, batch: EventBatch, signatures: Sequence[bytes]) -> None:
    lease.last_written = batch.rows[-1].seq, signatures[-1]
    entries.write(db, lease.number, batch.rows, signatures)
    inbox.index(db, lease.number, batch.events)
    signals.index(db, batch.events)
    taints.index(db, lease.number, batch.events)
    if batch.spent:
        spend.add_to_days(db, batch.user, batch.spent)
    if batch.notifications:
        notifications.add(db, lease.number, batch.notifications)
    if batch.wake_parent:
        db.execute("UPDATE runs SET nudged = 1 WHERE id = ?", (batch.wake_parent,))
    for child in batch.children_to_cancel:
        with contextlib.suppress(NotFound):  # A crash came before the child was created.
            inbox.post_cancel(db, child, inbox.BY_PARENT)


def end(db: Db, lease: Lease, batch: EventBatch, status: Status, *, has_cluster: bool) -> bool:
    """Returns False, and writes nothing, if this ending would leave an inbox item unread."""
    if status == "waiting" or not _append_if(db, lease, batch, status, "signalled = 0"):
        lock(db, lease, batch.rows[0].seq - 1)  # Against new inbox items.
        if status == "waiting" and inbox.has_unread(db, lease.number):
            return False
        if status == "completed" and signals.unread_steering(db, [lease.number]):
            return False
        append(db, lease, batch, status)
    spend.write(db, lease.number, batch.spend)
    if batch.next_run:  # Without an owner, it is due for any watcher, should this process die now.
        queued = db.clock.now() if has_cluster else None
        create(db, batch.next_run, None, served=True, queued=queued)
    if status in ("completed", "rejected"):
        db.at_commit("DELETE FROM receipts WHERE run IN (VALUES (?))", [(lease.number,)])
    return True
