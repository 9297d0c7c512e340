"""Writes a run's events, together with what they change in the other tables."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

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
_RUNS_PER_INSERT = 100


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


@dataclass(slots=True)
class NewRun:
    batch: EventBatch
    owner: str | None
    served: bool
    queued: float | None = None
    """For a run on a cluster: when a worker should notify the scheduler, if nobody has by then."""
    yes: bool = False

    @property
    def started(self) -> ev.RunStarted:
        first = self.batch.events[0]
        assert isinstance(first, ev.RunStarted)
        return first


def create(db: Db, runs: Sequence[NewRun]) -> list[Lease | None]:
    """None for a run whose id is taken. No two of the runs may be turns of one conversation."""
    leases: list[Lease | None] = []
    for start in range(0, len(runs), _RUNS_PER_INSERT):
        leases += _create(db, runs[start : start + _RUNS_PER_INSERT])
    return leases


def _create(db: Db, runs: Sequence[NewRun]) -> Iterator[Lease | None]:
    secrets = db.keyring.secrets
    titles = [title_of(run.started.task, secrets) for run in runs]
    signatures = [entries.sign(db, run.started.run, NO_HEAD, run.batch.rows) for run in runs]
    rows = [_row(db, *each) for each in zip(runs, titles, signatures, strict=True)]
    values = ", ".join([f"({'?, ' * len(rows[0])}'running')"] * len(rows))
    added = db.execute(
        "INSERT INTO runs (id, agent, user, session, parent, forked_from, labels, title, created,"
        f" owner, ticket, served, queued, yes, updated, seq, head, status) VALUES {values}"
        " ON CONFLICT DO NOTHING RETURNING id, number",
        [*chain.from_iterable(rows)],
    )
    numbers = dict(added.fetchall())
    for run, title, signed_rows in zip(runs, titles, signatures, strict=True):
        started, lease = run.started, None
        if (number := numbers.pop(started.run, None)) is not None:
            lease = Lease(started.run, number, run.owner or "")
            text = search_texts.text_of(started.task, secrets, is_child=bool(started.parent))
            search_texts.add(db, number, text, title)
            _write(db, lease, run.batch, signed_rows)
        yield lease


def _row(db: Db, run: NewRun, title: str, signatures: Sequence[bytes]) -> tuple[object, ...]:
    started, last = run.started, run.batch.rows[-1]
    names = [*map(db.keyring.seal_name, (started.agent, started.user, started.session))]
    links = (started.parent, started.forked_from)
    sealed = [db.keyring.seal(text, started.run) for text in (as_text(started.labels), title)]
    claim = (run.owner, next_ticket(db, names[-1]), run.served)
    queue = (run.queued, run.yes and signed.yes_token(db.keyring, started.run))
    latest = (last.at, last.seq, signatures[-1])
    return (started.run, *names, *links, *sealed, started.at, *claim, *queue, *latest)


def lock(db: Db, lease: Lease, seq: int) -> bytes:
    """Lock the run's row, and return its head. Raises unless the lease holds and `seq` is last."""
    query = f"SELECT head FROM runs {_FENCE}{db.for_update}"
    if not (found := db.execute(query, (lease.number, lease.token, seq)).fetchall()):
        raise _lost(lease)
    return bytes(found[0][0])


def _lost(lease: Lease) -> JournalError:
    return JournalError(f"run {lease.run} has a new owner or was erased; this process stops")


@dataclass(slots=True)
class RowUpdate:
    """The change that a batch makes to its run's row. It matches only while the lease holds."""

    query: str
    values: Sequence[object]
    signatures: Sequence[bytes]
    """Of the batch's events. The last becomes the run's head."""


@dataclass(slots=True)
class Append:
    """The write of a batch, to be called with a connection. With `ends`, it releases the run."""

    lease: Lease
    batch: EventBatch
    ends: Status | None = None
    has_cluster: bool = False
    applied: RowUpdate | None = None
    """Set if this transaction has updated the row already, together with other runs' rows."""

    def __call__(self, db: Db) -> bool:
        """Returns False, and writes nothing, if the ending would leave an inbox item unread."""
        lease, batch = self.lease, self.batch
        update = self.applied or _apply(db, self.usual_update(db))
        if update is None:
            lock(db, lease, batch.rows[0].seq - 1)  # Against new inbox items.
            if self.ends == "waiting" and inbox.has_unread(db, lease.number):
                return False
            if self.ends == "completed" and signals.unread_steering(db, [lease.number]):
                return False
            if (update := _apply(db, self._update(db, "TRUE"))) is None:
                raise _lost(lease)
        if (task := batch.screened_task) is not None:
            text = search_texts.text_of(task, db.keyring.secrets, is_child=False)
            search_texts.replace(db, lease.number, text, title_of(task, db.keyring.secrets))
        _write(db, lease, batch, update.signatures)
        if self.ends:
            self._end(db)
        return True

    def usual_update(self, db: Db) -> RowUpdate | None:
        """The update that needs no look at the inbox. None for a run that is to wait."""
        if self.ends == "waiting":
            return None
        return self._update(db, "signalled = 0" if self.ends else "TRUE")

    def _update(self, db: Db, condition: str) -> RowUpdate:
        lease, batch = self.lease, self.batch
        before, last = batch.rows[0].seq - 1, batch.rows[-1]
        known = lease.last_written or lease.head_at_claim
        head = known[1] if known and known[0] == before else lock(db, lease, before)
        signatures = entries.sign(db, lease.run, head, batch.rows)
        changes: dict[str, object] = {"seq": last.seq, "updated": last.at, "head": signatures[-1]}
        if batch.usage:
            changes |= {"usage": as_text(batch.usage), "held": as_text(batch.held)}
        if (task := batch.screened_task) is not None:
            changes["title"] = db.keyring.seal(title_of(task, db.keyring.secrets), lease.run)
        # Set only the columns that change, since setting a column rewrites a page of its index.
        if isinstance(batch.events[0], ev.RunResumed):  # This execution will check the child runs.
            changes |= {"status": "running", "nudged": False, "served": lease.served}
        elif lease.head_at_claim and lease.head_at_claim[0] == before:
            changes["status"] = "running"  # A failed run is cancelled without a `RunResumed`.
        cleared = ""  # Not among the values, since PostgreSQL cannot tell the type of a NULL there.
        if self.ends:
            changes["status"], cleared = self.ends, ", owner = NULL"
            cleared += ", cancel = NULL" if self.ends in FINAL else ""
            cleared += "" if self.ends == "interrupted" else ", queued = NULL, yes = 0"
        query = f"UPDATE runs SET {' = ?, '.join(changes)} = ?{cleared} {_FENCE} AND {condition}"
        return RowUpdate(query, (*changes.values(), lease.number, lease.token, before), signatures)

    def _end(self, db: Db) -> None:
        spend.write(db, self.lease.number, self.batch.spend)
        # Without an owner, the next run is due for any watcher, should this process die now.
        if next_run := self.batch.next_run:
            queued = db.clock.now() if self.has_cluster else None
            create(db, [NewRun(next_run, None, served=True, queued=queued)])
        if self.ends in ("completed", "rejected"):
            db.at_commit("DELETE FROM receipts WHERE run IN (VALUES (?))", [(self.lease.number,)])


def _apply(db: Db, update: RowUpdate | None) -> RowUpdate | None:
    """None unless the update has matched the row."""
    return update if update and db.execute(update.query, update.values).rowcount else None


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
