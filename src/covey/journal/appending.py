"""Writes a run's events, together with what they change in the other tables."""

import contextlib
from collections.abc import Sequence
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
_RUNS_PER_INSERT = 100  # Both databases limit the parameters of a statement.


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
    """A server or a watcher starts the run, so such a process continues it after a crash."""
    queued: float | None = None
    """For a run on a cluster: when a worker should notify the scheduler, if nobody has by then."""
    yes: bool = False
    """The run was handed to the cluster with `--yes`."""

    @property
    def started(self) -> ev.RunStarted:
        first = self.batch.events[0]
        assert isinstance(first, ev.RunStarted)
        return first


def create(db: Db, runs: Sequence[NewRun]) -> list[Lease | None]:
    """None for a run whose id is taken, also by an earlier one of `runs`.

    No two runs may have the same session. Tickets are read before the INSERT, so they would tie.
    """
    leases: list[Lease | None] = []
    for start in range(0, len(runs), _RUNS_PER_INSERT):
        leases += _insert(db, runs[start : start + _RUNS_PER_INSERT])
    return leases


def _insert(db: Db, runs: Sequence[NewRun]) -> list[Lease | None]:
    secrets = db.keyring.secrets
    titles = [title_of(run.started.task, secrets) for run in runs]
    signatures = [entries.sign(db, run.started.run, NO_HEAD, run.batch.rows) for run in runs]
    rows = [_row(db, *each) for each in zip(runs, titles, signatures, strict=True)]
    placeholders = f"({'?, ' * len(rows[0])}'running')"
    added = db.execute(
        "INSERT INTO runs (id, agent, user, session, parent, forked_from, labels, title, created,"
        " owner, ticket, served, queued, yes, updated, seq, head, status)"
        f" VALUES {', '.join([placeholders] * len(rows))}"
        " ON CONFLICT DO NOTHING RETURNING id, number",
        [*chain.from_iterable(rows)],
    )
    numbers, leases = dict(added.fetchall()), list[Lease | None]()
    for run, title, run_signatures in zip(runs, titles, signatures, strict=True):
        started, lease = run.started, None
        if (number := numbers.pop(started.run, None)) is not None:
            lease = Lease(started.run, number, run.owner or "")
            text = search_texts.text_of(started.task, secrets, is_child=bool(started.parent))
            search_texts.add(db, number, text, title)
            _write(db, lease, run.batch, run_signatures)
        leases.append(lease)
    return leases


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
    """The change that a batch makes to its run's row in `runs`."""

    query: str
    values: Sequence[object]
    signatures: Sequence[bytes]
    """One for each of the batch's events. The last becomes the run's head."""

    def execute(self, db: Db) -> bool:
        """False if the lease was lost, an earlier write is missing, or the condition fails."""
        return bool(db.execute(self.query, self.values).rowcount)


@dataclass(slots=True)
class Append:
    """Appends a batch. With `end_status`, it also ends the run and releases the lease."""

    lease: Lease
    batch: EventBatch
    end_status: Status | None = None
    has_cluster: bool = False
    executed_update: RowUpdate | None = None
    """On PostgreSQL: `fast_path_update`, if this transaction has executed it with other runs'."""

    def __call__(self, db: Db) -> bool:
        """Returns False, and writes nothing, if the ending would leave an inbox item unread."""
        if (update := self.executed_update or self._update_row(db)) is None:
            return False
        if (task := self.batch.screened_task) is not None:
            text = search_texts.text_of(task, db.keyring.secrets, is_child=False)
            search_texts.replace(db, self.lease.number, text, title_of(task, db.keyring.secrets))
        _write(db, self.lease, self.batch, update.signatures)
        if self.end_status:
            self._end(db)
        return True

    def fast_path_update(self, db: Db) -> RowUpdate | None:
        """An update that is safe without reading the inbox. Raises if the lease is found lost.

        An ending matches only if the run has never had a signal, so that no steering message is
        unread. None for the status `waiting`, for which the inbox must always be read.
        """
        if self.end_status == "waiting":
            return None
        return self._row_update(db, "signalled = 0" if self.end_status else "TRUE")

    def _update_row(self, db: Db) -> RowUpdate | None:
        if (update := self.fast_path_update(db)) and update.execute(db):
            return update
        lock(db, self.lease, self.batch.rows[0].seq - 1)  # Keeps new inbox items out.
        if self.end_status == "waiting" and inbox.has_unread(db, self.lease.number):
            return None
        if self.end_status == "completed" and signals.unread_steering(db, [self.lease.number]):
            return None
        if not (update := self._row_update(db, "TRUE")).execute(db):
            raise _lost(self.lease)
        return update

    def _row_update(self, db: Db, condition: str) -> RowUpdate:
        lease, batch = self.lease, self.batch
        before, last = batch.rows[0].seq - 1, batch.rows[-1]
        cached = lease.last_written or lease.head_at_claim
        head = cached[1] if cached and cached[0] == before else lock(db, lease, before)
        signatures = entries.sign(db, lease.run, head, batch.rows)
        changes: dict[str, object] = {"seq": last.seq, "updated": last.at, "head": signatures[-1]}
        if batch.usage:
            changes |= {"usage": as_text(batch.usage), "held": as_text(batch.held)}
        if (task := batch.screened_task) is not None:
            changes["title"] = db.keyring.seal(title_of(task, db.keyring.secrets), lease.run)
        # `last_written` cannot tell this, since an attempt that was rolled back sets it too.
        is_first_since_claim = lease.head_at_claim and lease.head_at_claim[0] == before
        # Set only the columns that change, since setting a column rewrites a page of its index.
        if isinstance(batch.events[0], ev.RunResumed):  # This execution will check the child runs.
            changes |= {"status": "running", "nudged": False, "served": lease.served}
        elif is_first_since_claim:  # A failed run is cancelled without a `RunResumed`.
            changes["status"] = "running"
        if self.end_status:
            changes["status"] = self.end_status
        assignments = ", ".join([f"{' = ?, '.join(changes)} = ?", *self._cleared_columns()])
        query = f"UPDATE runs SET {assignments} {_FENCE} AND {condition}"
        return RowUpdate(query, (*changes.values(), lease.number, lease.token, before), signatures)

    def _cleared_columns(self) -> list[str]:
        """As SQL, since PostgreSQL cannot infer the type of a NULL in a list of VALUES."""
        if self.end_status is None:
            return []
        cleared = ["owner = NULL"]
        if self.end_status in FINAL:
            cleared.append("cancel = NULL")
        if self.end_status != "interrupted":  # An interrupted run stays queued for another worker.
            cleared += ["queued = NULL", "yes = 0"]
        return cleared

    def _end(self, db: Db) -> None:
        spend.write(db, self.lease.number, self.batch.spend)
        # Without an owner, the next run is due for any watcher, should this process die now.
        if next_run := self.batch.next_run:
            queued = db.clock.now() if self.has_cluster else None
            create(db, [NewRun(next_run, None, served=True, queued=queued)])
        if self.end_status in ("completed", "rejected"):
            db.at_commit("DELETE FROM receipts WHERE run IN (VALUES (?))", [(self.lease.number,)])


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
